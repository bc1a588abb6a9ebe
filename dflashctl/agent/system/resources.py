"""Read the machine's memory cgroup, free disk space and listening ports."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.files import read_text

_CGROUPS = Path("/sys/fs/cgroup")
# The share of the last ten seconds in which all processes waited for memory, or at least one.
_ALL_WAITING_PERCENT, _SOME_WAITING_PERCENT = 5, 20
_FULL_BELOW = 4_000_000
_REMOTE_MOUNT = re.compile(r"^\S+ (\S+) (?:nfs|cifs|smb|ceph|lustre|fuse)", re.MULTILINE)
_LISTENING = "0A"


class Memory(NamedTuple):
    oom_kills: int = 0
    # Only pressure shows this. A container's `memory.high` is set, and counted, outside of it.
    starved: bool = False


def memory_cgroup(membership: str | None = None, root: Path = _CGROUPS) -> list[Path]:
    """Return the folders of this process's memory cgroup and its parents, on v1 or v2."""
    lines = membership or read_text(Path("/proc/self/cgroup"))
    old, new = re.search(r"^\d+:memory:/(.*)", lines, re.M), re.search(r"^0::/(.*)", lines, re.M)
    base, path = (root / "memory", old[1]) if old else (root, new[1] if new else "")
    return [
        folder for folder in (base / path, *(base / path).parents) if base in (folder / "_").parents
    ]


def read_memory(cgroup: list[Path]) -> Memory:
    events = [read_text(f / "memory.events") or read_text(f / "memory.oom_control") for f in cgroup]
    kills = [n for text in events for n in re.findall(r"^oom_kill (\d+)", text, re.MULTILINE)]
    pressure = next(filter(None, (read_text(folder / "memory.pressure") for folder in cgroup)), "")
    waiting = dict(re.findall(r"^(some|full) avg10=(\d+\.\d+)", pressure, re.MULTILINE))
    starved = (
        float(waiting.get("full", 0)) >= _ALL_WAITING_PERCENT
        or float(waiting.get("some", 0)) >= _SOME_WAITING_PERCENT
    )
    return Memory(int(kills[0]) if kills else 0, starved)


def free_bytes(folder: Path) -> int | None:
    """Return the free bytes, 0 if no inode is left, or None if the file system does not say."""
    with suppress(OSError):
        disk = os.statvfs(folder)
        if disk.f_blocks and not disk.f_flag & os.ST_RDONLY:
            return 0 if disk.f_files and not disk.f_favail else disk.f_bavail * disk.f_frsize
    return None


def linked_folders(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> list[Path]:
    """Return where the links in a folder lead, but not to a network, which can block for good."""
    remote = [point.replace("\\040", " ") for point in _REMOTE_MOUNT.findall(read_text(mounts))]
    with suppress(OSError):
        targets = [Path(os.path.realpath(p)) for p in sorted(folder.iterdir()) if p.is_symlink()]
        return [t for t in targets if not any(map(t.is_relative_to, remote)) and os.path.isdir(t)]
    return []


def one_for_each_disk(folders: Iterable[Path]) -> list[Path]:
    """Return the first of these folders on each file system."""
    first: dict[int, Path] = {}
    for folder in folders:
        with suppress(OSError):
            first.setdefault(folder.stat().st_dev, folder)
    return list(first.values())


def full_disks(folders: Iterable[Path], below: int = _FULL_BELOW) -> list[str]:
    """Return one of these folders for each file system that is full."""
    free = {str(folder): free_bytes(folder) for folder in one_for_each_disk(folders)}
    return [folder for folder, amount in free.items() if amount is not None and amount < below]


def is_listening(port: int) -> bool:
    tables = read_text(Path("/proc/net/tcp")) + read_text(Path("/proc/net/tcp6"))
    return bool(re.search(rf"^\s*\d+: \w+:{port:04X} \S+ {_LISTENING} ", tables, re.MULTILINE))
