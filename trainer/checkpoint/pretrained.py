"""Finding and reading the files of a trained drafter, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.checkpoint.layouts import is_speculators
from trainer.data.hub import HUB_NAME
from trainer.utils.errors import InputError, one_line
from trainer.utils.text_io import as_text, open_bytes

_MASK_EMBEDDING = "mask_embedding.pt"
# speculators may save its frozen copies of the target's matrices.
_TARGET_TENSORS = ("embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm")
_ADVICE = (
    "give the folder or Hub name of a DFlash drafter, such as one that train or export wrote; "
    "docs/trainer/adapting.md lists what can be read"
)


def is_on_hub(name: str) -> bool:
    """Whether `name` looks like a model's name on the Hub, and is no path on this machine."""
    return bool(HUB_NAME.fullmatch(name)) and not Path(name).exists()


def locate(source: str | Path, *, weights: bool = True) -> Path:
    """Return the drafter's folder. What is not on disk, and looks like a Hub name, is fetched."""
    folder = Path(source).expanduser()
    if is_on_hub(str(source)):
        folder = _download(str(source), weights=weights)
    if (folder / "drafter").is_dir():
        folder /= "drafter"
    if not (folder / "config.json").is_file():
        raise InputError(f"{source} holds no config.json", _ADVICE)
    return folder


def _download(name: str, *, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    files = ["config.json", _MASK_EMBEDDING, *(["model*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The Hub's client passes on the errors of its HTTP library.
        raise InputError(
            f"{name} is no folder, and the Hub does not give it: {one_line(error)}",
            "check the path or the name; a gated model needs HF_TOKEN",
        ) from error


@contextmanager
def reading(source: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        reason = f"config.json lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot load the drafter in {source}: {reason}", _ADVICE) from error


def stored_config(folder: Path) -> Any:
    if (folder / _MASK_EMBEDDING).exists():
        raise ValueError(f"it has a {_MASK_EMBEDDING}, which this trainer does not implement")
    with open_bytes(folder / "config.json") as file:
        return json.load(as_text(file, folder / "config.json"))


def stored_weights(folder: Path) -> dict[str, Tensor]:
    whole, shards = folder / "model.safetensors", sorted(folder.glob("model-*-of-*.safetensors"))
    weights: dict[str, Tensor] = {}
    for path in shards if shards and not whole.exists() else [whole]:
        weights |= load_file(path)
    if is_speculators(stored_config(folder)):
        for name in _TARGET_TENSORS:
            weights.pop(f"{name}.weight", None)
    return weights
