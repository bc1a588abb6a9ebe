"""Writing the drafter as vLLM, SGLang, llama.cpp and dflash load it."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from trainer.checkpoint.hf_format import basic_config, served_config
from trainer.checkpoint.metadata import Record
from trainer.checkpoint.model_card import model_card
from trainer.model import Drafter
from trainer.utils.errors import writing
from trainer.utils.files import digest, move_aside, replacing

FILES = ("config.json", "README.md", "model.safetensors")


def export(drafter: Drafter, record: Record, folder: Path) -> None:
    """Write the weights, config and model card. A file that is not this run's own is kept."""
    weights = _served_weights(drafter)
    config_text, earlier_text = (
        json.dumps(build(drafter.config), indent=2) + "\n"
        for build in (served_config, basic_config)
    )
    seed = record.settings.get("seed")
    run = digest([record.target["fingerprint"], record.data["fingerprint"], record.drafter, seed])
    with writing(folder, "the same command writes it from the checkpoint", SafetensorError):
        folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            if not _is_own(folder / name, (config_text, earlier_text), run):
                move_aside(folder / name)
        # The weights are renamed into place last, since they mark the export as done.
        with (
            replacing(folder / "model.safetensors") as tensors,
            replacing(folder / "config.json") as config,
            replacing(folder / "README.md") as card,
        ):
            config.write_text(config_text)
            card.write_text(_signed(model_card(record, folder)), encoding="utf-8")
            save_file(
                weights, tensors, metadata={"format": "pt", "step": str(record.step), "run": run}
            )
            _sort_metadata(tensors)
            # safetensors ignores the umask, and a server often runs as another user.
            shutil.copymode(config, tensors)


def is_exported(drafter: Drafter, folder: Path) -> bool:
    """Compare the weights, since a run that fell back can reach the same step with other ones."""
    try:
        stored = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError):
        return False
    weights = _served_weights(drafter)
    same = stored.keys() == weights.keys() and all(stored[n].equal(w) for n, w in weights.items())
    return same and (folder / "config.json").exists()


def _is_own(path: Path, config_texts: tuple[str, ...], run: str) -> bool:
    try:
        if path.suffix == ".safetensors":
            metadata = safe_open(path, "pt").metadata() or {}  # type: ignore[no-untyped-call]
            return "step" in metadata and metadata.get("run", run) == run
        text = path.read_text(encoding="utf-8")
        return text in (*config_texts, _signed(text.rpartition("\n<!--")[0]))
    except (OSError, ValueError, SafetensorError):
        return False


def _signed(card: str) -> str:
    """Append a checksum, so that the next export can tell whether the card was edited."""
    return f"{card}\n<!-- checksum {digest(card)} -->\n"


def _sort_metadata(path: Path) -> None:
    """safetensors writes its metadata in random order, so equal exports would differ in bytes."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":")).encode().ljust(size))


def _served_weights(drafter: Drafter) -> dict[str, torch.Tensor]:
    return {name: w.to("cpu", torch.bfloat16) for name, w in drafter.state_dict().items()}
