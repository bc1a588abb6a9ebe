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
# The share of the last ten seconds in which every process waited for memory.
_STARVED_PERCENT = 10
_FULL_BELOW = 4_000_000
_LISTENING = "0A"


class Memory(NamedTuple):
    oom_kills: int = 0
    throttled: int = 0  # how often the cgroup went over `memory.high`
    waiting_percent: float = 0.0

    def starved_since(self, earlier: Memory) -> bool:
        """Whether the job is short of RAM. File reads hit `memory.high` too, but lose no time."""
        throttled = self.throttled > earlier.throttled and self.waiting_percent >= 1
        return throttled or self.waiting_percent >= _STARVED_PERCENT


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
    highs = [n for text in events for n in re.findall(r"^high (\d+)", text, re.MULTILINE)]
    pressure = next(filter(None, (read_text(folder / "memory.pressure") for folder in cgroup)), "")
    waiting = re.search(r"^full avg10=(\d+\.\d+)", pressure, re.MULTILINE)
    return Memory(
        int(kills[0]) if kills else 0, sum(map(int, highs)), float(waiting[1]) if waiting else 0.0
    )


def free_bytes(folder: Path) -> int | None:
    """Return the free bytes, 0 if no inode is left, or None if the file system does not say."""
    with suppress(OSError):
        disk = os.statvfs(folder)
        if disk.f_blocks and not disk.f_flag & os.ST_RDONLY:
            return 0 if disk.f_files and not disk.f_favail else disk.f_bavail * disk.f_frsize
    return None


def full_disks(folders: Iterable[Path], below: int = _FULL_BELOW) -> list[str]:
    """Return one of these folders for each file system that is full."""
    full: dict[int, str] = {}
    for folder in folders:
        with suppress(OSError):
            if (free := free_bytes(folder)) is not None and free < below:
                full.setdefault(folder.stat().st_dev, str(folder))
    return list(full.values())


def is_listening(port: int) -> bool:
    tables = read_text(Path("/proc/net/tcp")) + read_text(Path("/proc/net/tcp6"))
    return bool(re.search(rf"^\s*\d+: \w+:{port:04X} \S+ {_LISTENING} ", tables, re.MULTILINE))
