"""Checkpoints: folders of JSON and safetensors that appear whole or not at all.

Every later release must read this format. Readers ignore keys and files that they do not know,
so FORMAT rises only when an older reader would go wrong.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from trainer.errors import InputError, TrainerError
from trainer.files import sync
from trainer.model import Drafter
from trainer.optimizer import Optimizer

FORMAT = 1
_KEPT = 2


@dataclass(frozen=True)
class Record:
    """The content of checkpoint.json."""

    step: int
    cursor: int
    """Documents drawn so far. With the seed, it fixes every later batch and anchor."""
    target: dict[str, Any]
    """`name` and `fingerprint`."""
    data: dict[str, Any]
    """`path`, `rows` and `fingerprint`."""
    drafter: dict[str, Any]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: Record

    def restore(self, drafter: Drafter, optimizer: Optimizer) -> None:
        with _reading(self.folder):
            weights = load_file(self.folder / "model.safetensors")
            if weights.keys() != drafter.state_dict().keys():
                raise ValueError("model.safetensors holds other tensors than the drafter")
            drafter.load_state_dict(weights)
            optimizer.load(load_file(self.folder / "optimizer.safetensors"))

    def require_same(self, now: Record) -> None:
        """Refuse to resume as another run. Devices, batch shape, rate and length may change."""
        was = self.record
        differences = []
        if was.target["fingerprint"] != now.target["fingerprint"]:
            label = "{name} (weights {fingerprint})".format_map
            differences.append(f"target: was {label(was.target)}, now {label(now.target)}")
        else:
            differences += _changes(was.drafter, now.drafter)
        if was.data["fingerprint"] != now.data["fingerprint"]:
            label = "{path} ({rows} rows, content {fingerprint})".format_map
            differences.append(f"data: was {label(was.data)}, now {label(now.data)}")
        differences += _changes({"seed": was.settings["seed"]}, now.settings)
        if differences:
            raise InputError(
                "\n  ".join([f"{self.folder} belongs to another run", *differences]),
                "go back to those settings to resume, or start anew with another --output",
            )


def _changes(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    names = {"num_hidden_layers": "drafter_layers"}
    return [
        f"{names.get(key, key)}: was {value}, now {now[key]}"
        for key, value in was.items()
        if key in now and now[key] != value
    ]


def latest(output: Path) -> Checkpoint | None:
    if not (folders := _folders(output)):
        return None
    folder = folders[-1]
    with _reading(folder):
        stored = json.loads((folder / "checkpoint.json").read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder} has format {stored['format']}, and this trainer reads up to {FORMAT}",
                "resume with the newer trainer that wrote it",
            )
        return Checkpoint(folder, Record(**{f.name: stored[f.name] for f in fields(Record)}))


def save(output: Path, record: Record, drafter: Drafter, optimizer: Optimizer) -> Path:
    root = output / "checkpoints"
    folder, scratch = root / f"step-{record.step:08d}", root / ".partial"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        save_file(drafter.state_dict(), scratch / "model.safetensors")
        save_file(optimizer.tensors(), scratch / "optimizer.safetensors")
        text = json.dumps({"format": FORMAT, **asdict(record)}, indent=2)
        (scratch / "checkpoint.json").write_text(text + "\n")
        for path in [*scratch.iterdir(), scratch]:
            sync(path)
        scratch.rename(folder)
        sync(root)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise TrainerError(
            f"cannot write {folder}: {error}",
            "check the disk; the same command resumes from the checkpoint before",
        ) from error
    for old in _folders(output)[:-_KEPT]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        shutil.rmtree(old.rename(scratch))
    return folder


def _folders(output: Path) -> list[Path]:
    """Oldest first."""
    found = [p for p in output.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"checkpoint {folder} is damaged: {reason}",
            "move that folder away, and the run resumes from the one before it, if any",
        ) from error
