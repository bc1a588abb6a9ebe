"""The list of files that defines a release."""

from __future__ import annotations

import hashlib
import json
from typing import TypedDict


class FileEntry(TypedDict):
    sha256: str
    size: int
    executable: bool


# Keyed by relative path, with forward slashes.
Manifest = dict[str, FileEntry]


def release_id(files: Manifest) -> str:
    """The name of a release: a hash of its paths, contents and run bits."""
    rows = sorted((path, entry["sha256"], entry["executable"]) for path, entry in files.items())
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]


def changed_paths(old: Manifest, new: Manifest) -> list[str]:
    """The paths that `new` adds or alters."""
    return sorted(path for path, entry in new.items() if old.get(path) != entry)


def parents(path: str) -> list[str]:
    """`a/b/c` gives `a` and `a/b`."""
    return [path[:at] for at, letter in enumerate(path) if letter == "/"]
