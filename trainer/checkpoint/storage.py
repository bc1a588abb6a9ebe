"""Checkpoints: folders of JSON and safetensors files that are written atomically.

Every later release must read this format. Readers ignore keys and files that they do not know, so
FORMAT only increases when an older reader would misread a checkpoint.
"""

import itertools
import json
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.checkpoint.metadata import Record
from trainer.utils import log
from trainer.utils.errors import InputError, writing
from trainer.utils.files import checksum, creating, digest, holds_only, sync

FORMAT = 3
_TENSOR_FILES = ("model.safetensors", "optimizer.safetensors")
_FILES = ("checkpoint.json", *_TENSOR_FILES)


class Damaged(InputError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(
            f"checkpoint {folder} is damaged: {reason}",
            "use another checkpoint, or restore this one from a copy",
        )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: Record

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / "model.safetensors")

    def optimizer_state(self) -> dict[str, Tensor]:
        return load_file(self.folder / "optimizer.safetensors")


def read(folder: Path, needed: Sequence[str] = _TENSOR_FILES) -> Checkpoint:
    """Read a checkpoint. Raises Damaged if its record or a `needed` file fails its checksum."""
    try:
        stored = json.loads((folder / "checkpoint.json").read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder} has format {stored['format']}, and this trainer reads up to {FORMAT}",
                "use the newer trainer that wrote it",
            )
        if "digest" in stored and stored.pop("digest") != digest(stored):
            raise ValueError("checkpoint.json does not match its checksum")
        for name in needed:
            safe_open(folder / name, "pt")
            if "checksums" in stored and checksum(folder / name) != stored["checksums"][name]:
                raise ValueError(f"{name} does not match its checksum")
        known = {f.name: stored[f.name] for f in fields(Record) if f.name in stored}
        return Checkpoint(folder, Record(**known))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise Damaged(folder, reason) from error


def latest(output: Path, needed: Sequence[str] = _TENSOR_FILES) -> Checkpoint | None:
    """Return a run's newest intact checkpoint, or None if the run has no checkpoints."""
    faults: list[str] = []
    for folder in reversed(folders(output)):
        try:
            found = read(folder, needed)
        except Damaged as damage:
            faults.append(damage.cause)
            continue
        if faults:
            log.notice("\n".join([*faults, f"falling back to {folder}"]))
        return found
    if faults:
        raise no_intact_checkpoint(str(output), faults)
    return None


def no_intact_checkpoint(owner: str, faults: Sequence[str]) -> InputError:
    return InputError(
        "\n  ".join([f"{owner} has no intact checkpoint", *faults]),
        "restore one from a copy, or start a new run with another --output",
    )


def set_aside_after(output: Path, step: int, unshared: Collection[Path] = ()) -> None:
    """Rename the checkpoints after `step`, so that those steps can be saved again.

    They were skipped because they are damaged, or `unshared`: missing from another rank's folder.
    """
    for folder in folders(output):
        if _step(folder) > step:
            why = "unshared" if folder in unshared else "damaged"
            names = (folder.with_name(f"{why}-{n}-{folder.name}") for n in itertools.count(1))
            with writing(folder, "the same command tries again"):
                kept = folder.rename(next(name for name in names if not name.exists()))
            log.notice(f"moved the {why} checkpoint to {kept}")


def folder_of(output: Path, step: int) -> Path:
    return output / "checkpoints" / f"step-{step:08d}"


def write(
    output: Path, record: Record, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]
) -> Path:
    folder = folder_of(output, record.step)
    scratch = folder.with_name(".partial")
    with (
        writing(folder, "the same command resumes from the checkpoint before", SafetensorError),
        creating(folder, scratch, _FILES),
    ):
        _fill(scratch, record, dict(zip(_TENSOR_FILES, (weights, optimizer_state), strict=True)))
    return folder


def prune(output: Path, keep: int) -> None:
    """Remove old checkpoints of the run that wrote the newest, unless they hold other files too."""
    records: dict[Path, Record] = {}
    for folder in (found := folders(output)):
        with suppress(InputError):
            records[folder] = read(folder, needed=()).record
    newest = max(records.values(), key=lambda record: record.step, default=None)
    own = [path for path, record in records.items() if newest and not record.conflicts(newest)]
    for old in (folder for folder in found if folder not in own[-keep:]):
        if old not in own or not holds_only(old, _FILES):
            log.notice(f"kept {old}: it may hold something that this run did not write")
            continue
        with writing(old, "the same command resumes"):
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            shutil.rmtree(old.rename(old.with_name(".partial")))


def _fill(folder: Path, record: Record, files: Mapping[str, dict[str, Tensor]]) -> None:
    # A stop leaves little time, so one file is flushed and hashed while the next is written.
    with ThreadPoolExecutor(thread_name_prefix="checkpoint") as pool:
        flushes, sums = [], {}
        for name, tensors in files.items():
            save_file(tensors, folder / name)
            flushes.append(pool.submit(sync, folder / name))
            sums[name] = pool.submit(checksum, folder / name)
        for flush in flushes:
            flush.result()
    checksums = {name: future.result() for name, future in sums.items()}
    # A reader of format 1 knows no packing window, and would count the cursor in another order.
    version = 1 if record.packing_window == 1 else 2
    if not record.is_plain or record.settings.get("optimizer") == "muon":
        version = 3  # An older reader would train or export it without its window, or Muon.
    stored = {"format": version, **asdict(record), "checksums": checksums}
    text = json.dumps({**stored, "digest": digest(stored)}, indent=2)
    (folder / "checkpoint.json").write_text(text + "\n")


def folders(output: Path) -> list[Path]:
    """List a run's checkpoint folders, oldest first."""
    found = [p for p in output.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(found, key=_step)


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
