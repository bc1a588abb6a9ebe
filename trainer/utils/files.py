"""Hashes, locks, and writing files that survive a crash."""

import fcntl
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.utils.errors import InputError


class Locked(InputError):
    """Another process holds the lock."""


def digest(value: object) -> str:
    """A short hash of a JSON value. Checkpoints and answer files store it, so it cannot change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class ListDigest:
    """The `digest` of a list that is never held whole."""

    def __init__(self) -> None:
        self._hashed, self._separator = hashlib.sha256(b"["), ""

    def append(self, item: object) -> None:
        self._hashed.update((self._separator + json.dumps(item, sort_keys=True)).encode())
        self._separator = ", "

    def result(self) -> str:
        whole = self._hashed.copy()
        whole.update(b"]")
        return whole.hexdigest()[:16]


def checksum(path: Path) -> str:
    """Finds accidental damage, at the speed of a disk."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
    return f"crc32:{crc:08x}"


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path`, whole, when the block ends."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def exclusive(lock: Path, output: Path) -> Iterator[None]:
    """Keep other trainers away from `output` by locking the file `lock`."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        handle = lock.open("ab")
    except OSError as error:
        raise InputError(
            f"cannot write to {output}: {error.strerror} ({error.filename})",
            "choose another --output",
        ) from error
    with handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Locked(
                f"another trainer is writing to {output}", "stop it, or choose another --output"
            ) from None
        yield
