"""Reading text as editors save it, and writing files that survive a crash."""

import codecs
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import InputError

_BINARY = {b"\x1f\x8b": "gzip", b"PAR1": "Parquet", b"PK\x03\x04": "zip", b"\x28\xb5/\xfd": "zstd"}
_UNDECODED = re.compile("[\udc80-\udcff\x00]")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (number, line) from UTF-8, UTF-16 or UTF-32 text with any line ending."""
    advice = "save it as plain UTF-8 text"
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        for magic, kind in _BINARY.items():
            if head.startswith(magic):
                raise InputError(f"{path} is a {kind} file", f"unpack or convert it, and {advice}")
        with path.open(encoding=_encoding(head), errors="surrogateescape") as text:
            for number, line in enumerate(text, 1):
                if _UNDECODED.search(line):
                    raise InputError(f"{path}:{number}: this line is not UTF-8 text", advice)
                # Files joined by `cat` carry a byte order mark at each seam.
                yield number, line.removeprefix("\ufeff").rstrip("\n")
    except UnicodeError as error:
        raise InputError(f"{path} is damaged text: {error}", advice) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}",
            f"check the path; a relative one starts from {Path.cwd()}",
        ) from error


def _encoding(head: bytes) -> str:
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    # Both JSON and YAML open with an ASCII character, so a zero byte gives UTF-16 away.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(head.find(0), "utf-8")


def digest(value: object) -> str:
    """A short hash of a JSON value. Checkpoints and answer files store it, so it cannot change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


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
            raise InputError(
                f"another trainer is writing to {output}", "stop it, or choose another --output"
            ) from None
        yield
