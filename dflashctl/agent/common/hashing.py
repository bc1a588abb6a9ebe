"""The hashes of files and releases. Loading hashlib is a cost that `status` does without."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .manifest import Manifest

CHUNK = 1 << 20


def release_id(files: Manifest) -> str:
    """The name of a release: a hash of its paths, contents and run bits."""
    rows = sorted((path, entry["sha256"], entry["executable"]) for path, entry in files.items())
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def hash_start(file: IO[bytes], size: int) -> hashlib._Hash:
    """The hash of a file's first bytes, after which it is left."""
    digest = hashlib.sha256()
    file.seek(0)
    for chunk in chunks_of(file, size):
        digest.update(chunk)
    return digest


def chunks_of(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (chunk := file.read(min(CHUNK, size))):
        size -= len(chunk)
        yield chunk
