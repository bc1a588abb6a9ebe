"""Measure and delete trees of files. Neither follows a link, or enters another mount."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_BLOCK = 512
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class Meter:
    """Add up the space that files take on the disk. A file with several names counts only once."""

    def __init__(self, mounts: Iterable[Path]) -> None:
        self._mounts = set(map(str, mounts))
        self._seen: set[tuple[int, int]] = set()
        self.skipped: dict[str, str] = {}  # each folder that was not counted, and why

    def measure(self, *tops: Path) -> int:
        """Return the bytes at and below these paths, which may themselves be mount points."""
        total = 0
        for top in tops:
            start = str(top.parent.resolve() / top.name)
            pending = [start]
            while pending:
                path = pending.pop()
                try:
                    info = os.lstat(path)
                    if path in self._mounts and path != start:
                        self.skipped[path] = "another file system is mounted there"
                        continue
                    total += self._size(info)
                    if stat.S_ISDIR(info.st_mode):
                        pending += [f"{path}/{name}" for name in os.listdir(path)]
                    elif path == start and os.path.isdir(path):
                        self.skipped[path] = f"it is a link to {os.readlink(path)}"
                except FileNotFoundError:  # a job removes its old checkpoints
                    pass
                except OSError as error:
                    self.skipped[path] = error.strerror or str(error)
        return total

    def _size(self, info: os.stat_result) -> int:
        if info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode):
            if (info.st_dev, info.st_ino) in self._seen:
                return 0
            self._seen.add((info.st_dev, info.st_ino))
        return info.st_blocks * _BLOCK


def delete_tree(top: Path, keep_top: bool = False) -> str | None:
    """Delete all that can be deleted. Return the first path that stayed and why, if any did.

    It holds one folder open and uses names relative to that. So no depth is too great, and a
    folder that is swapped for a link meanwhile is not entered.
    """
    problem = None
    start = top if keep_top else top.parent
    here = os.open(start, _FOLDER | (os.O_NOFOLLOW if keep_top else 0))
    emptied = None
    try:
        # For each folder on the way down: its name, its identity, and the entries that are left.
        levels = [(str(start), os.fstat(here), os.listdir(here) if keep_top else [top.name])]
        while levels[-1][2] or len(levels) > 1:
            if not (entries := levels[-1][2]):
                emptied = levels.pop()[0]
                levels[-1][2].append(emptied)
                here = _enter(here, "..")
                if not os.path.samestat(os.fstat(here), levels[-1][1]):
                    return f"{top}: one of its folders was moved meanwhile"
                continue
            name = entries.pop()
            try:
                if not _delete_entry(here, name, may_descend=name != emptied):
                    names = _list_for_deletion(here, name)
                    here = _enter(here, name)
                    levels.append((name, os.fstat(here), names))
            except FileNotFoundError:  # another process deletes the same tree
                pass
            except OSError as error:
                path = os.path.join(*(level[0] for level in levels), name)
                problem = problem or f"{path}: {error.strerror}"
            emptied = None
    finally:
        os.close(here)
    return problem


def _delete_entry(folder: int, name: str, may_descend: bool) -> bool:
    """Return False for a folder that has to be emptied first. A mount point raises EBUSY."""
    try:
        os.rmdir(name, dir_fd=folder)
    except NotADirectoryError:
        os.unlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY and may_descend:
            return False
        raise
    return True


def _list_for_deletion(folder: int, name: str) -> list[str]:
    """List a folder, and first lift a read-only mode, such as package caches give theirs."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    try:
        path = f"/proc/self/fd/{handle}"
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            with suppress(OSError):  # it is another user's
                os.chmod(path, 0o700)
        return os.listdir(f"{path}/.")
    finally:
        os.close(handle)


def _enter(folder: int, name: str) -> int:
    entered = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
    os.close(folder)
    return entered
