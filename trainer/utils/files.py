"""Hashes, locks, and file writes that survive a crash and destroy nothing of the user's."""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.utils import log
from trainer.utils.errors import InputError


class Locked(InputError):
    """Another process holds the lock."""


def digest(value: object) -> str:
    """A short hash of a JSON value. Checkpoints and response files store it: never change it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class ListDigest:
    """Computes the `digest` of a list one item at a time."""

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
    """A fast checksum of a file, which detects accidental damage."""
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
    """Yield a temporary path that atomically replaces `path` when the block ends."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def creating(folder: Path, scratch: Path, names: Collection[str]) -> Iterator[None]:
    """Create `folder` atomically. The block writes the files `names` into the folder `scratch`."""
    discard(scratch, names)
    scratch.mkdir(parents=True)
    try:
        yield
        for path in (*scratch.iterdir(), scratch):
            sync(path)
        scratch.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def holds_only(folder: Path, names: Collection[str]) -> bool:
    """Whether this is a real folder with only these files, or safetensors' temporary ones."""
    own = (p.is_file() and (p.name in names or p.match(".tmp??????")) for p in folder.glob("*"))
    return folder.is_dir() and not folder.is_symlink() and all(own)


def discard(folder: Path, names: Collection[str]) -> None:
    """Remove a leftover folder of the files `names`. If it holds more, move it aside instead."""
    if holds_only(folder, names):
        shutil.rmtree(folder)
    else:
        move_aside(folder)


def move_aside(path: Path) -> None:
    """Free a name by renaming whatever has it to NAME.kept-1, or the next free number."""
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.kept-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        log.notice(f"kept {path} as {kept.name}: it may hold something that this run did not write")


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
