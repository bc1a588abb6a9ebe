"""The list of files that defines a release."""

from __future__ import annotations

from typing import TypedDict

from .messages import ReleaseChange


class FileEntry(TypedDict):
    sha256: str
    size: int
    executable: bool


# Keyed by relative path, with forward slashes.
Manifest = dict[str, FileEntry]


def changed_paths(old: Manifest, new: Manifest) -> list[str]:
    """Return the paths that `new` adds or changes."""
    return sorted(path for path, entry in new.items() if old.get(path) != entry)


def compare(release: str, files: Manifest, previous: str | None, old: Manifest) -> ReleaseChange:
    changed, removed = changed_paths(old, files), sorted(old.keys() - files.keys())
    added = [path for path in changed if path not in old]
    return ReleaseChange(
        release=release, previous=previous, changed=changed, added=added, removed=removed
    )


def parents(path: str) -> list[str]:
    """Return the folders above a path: `a/b/c` gives `a` and `a/b`."""
    return [path[:at] for at, letter in enumerate(path) if letter == "/"]
