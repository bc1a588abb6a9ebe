"""Atomic file writes, and JSON records that carry a format number."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from .errors import HostError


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


def write_record(path: Path, record: Mapping[str, object], version: int = 1) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps({**record, "format": version}).encode())
        file.flush()
        os.fsync(file.fileno())


def read_record(path: Path, newest: int = 1) -> Any:
    """Return the record, or None if it is missing. Refuse a format higher than `newest`."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise HostError(f"the record {path} is damaged", "move it away, and try again") from None
    if version > newest:
        raise HostError(
            f"the record {path} has format {version}, and this dflashctl reads up to {newest}",
            "upgrade dflashctl",
        )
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
