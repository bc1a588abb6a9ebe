"""Atomic file writes, and JSON records that carry a format number."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from .errors import HostError
from .shapes import fits


class DamagedRecord(HostError):
    """A record exists, but cannot be read or is not what its reader needs."""


class _Damage:
    """The damaged records that this process has met. Each is reported once."""

    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self.report: Callable[[str], None] = lambda text: None

    def note(self, path: Path, error: DamagedRecord) -> None:
        if path not in self.paths:
            self.paths.add(path)
            self.report(f"warning: {error.message}, so it is ignored")


damage = _Damage()


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """Write a temporary file and rename it over `path`. Open readers keep the old file."""
    draft = path.with_name(f".dflashctl-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def is_temporary(name: str) -> bool:
    """Whether this names bytecode, or a temporary file left by a writer that was killed."""
    return name == "__pycache__" or name.startswith(".dflashctl-")


def write_record(
    path: Path, record: Mapping[str, object], version: int = 1, durable: bool = True
) -> None:
    """Write a record. A power cut leaves the new one or, if not `durable`, maybe the old one."""
    existing = nearest_existing(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps({**record, "format": version}).encode())
        file.flush()
        os.fsync(file.fileno())
    for folder in path.parents if durable else ():
        sync_folder(folder)
        if folder == existing:
            break


def sync_folder(folder: Path) -> None:
    """Make the renames and removals in a folder survive a power cut."""
    with suppress(OSError):  # some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_record(path: Path, newest: int = 1, shape: object = dict) -> Any:
    """Return the record, or None if it is missing or damaged. Damage is noted in `damage`."""
    try:
        return parse_record(path, newest, shape)
    except DamagedRecord as error:
        damage.note(path, error)
        return None


def parse_record(path: Path, newest: int, shape: object) -> Any:
    """Return the record, or None if it is missing. Refuse a format higher than `newest`."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DamagedRecord(f"the record {path} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        record = None
    numbered = fits(record, {"format": int})
    if numbered and (version := record["format"]) > newest:
        raise HostError(
            f"the record {path} has format {version}, and this dflashctl reads up to {newest}",
            "upgrade dflashctl",
        )
    if not (numbered and fits(record, shape)):
        raise DamagedRecord(f"the record {path} is damaged")
    return record


def unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    path, number = folder / f"{stem}{suffix}", 1
    while os.path.lexists(path):
        number += 1
        path = folder / f"{stem}-{number}{suffix}"
    return path


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def read_text(path: str | Path) -> str:
    """Return the text of a file of /proc or /sys, or "" if it cannot be read."""
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
