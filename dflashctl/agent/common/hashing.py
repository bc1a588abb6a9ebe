"""Hash files and releases. This is its own module so that `status` need not load hashlib."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from .manifest import Manifest

CHUNK = 1 << 20


def release_id(files: Manifest) -> str:
    """Return a release's id: a hash of its paths, contents and executable bits."""
    rows = sorted((path, entry["sha256"], entry["executable"]) for path, entry in files.items())
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]


def stamp_of(info: os.stat_result) -> int:
    """Return a number that changes when a file is written or replaced, even with its old date."""
    return hash((info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hash_start(file, sys.maxsize).hexdigest()


def hash_start(file: IO[bytes], size: int) -> hashlib._Hash:
    """Hash the first `size` bytes of a file, and leave its position just after them."""
    digest = hashlib.sha256()
    file.seek(0)
    for chunk in chunks_of(file.read, size):
        digest.update(chunk)
    return digest


def chunks_of(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    while size and (chunk := read(min(CHUNK, size))):
        size -= len(chunk)
        yield chunk
