"""How much disk, shared memory and memory a job would have."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ..common.files import nearest_existing, read_text
from ..common.host_facts import Disk, MemoryFacts, SharedMemory
from ..system.resources import free_bytes, memory_cgroup, read_memory

_SHM = Path("/dev/shm")


def read_disks(folders: list[Path]) -> list[Disk]:
    """Return the free space of each file system that holds one of these folders."""
    disks: dict[int, Disk] = {}
    for folder in map(nearest_existing, folders):
        if (free := free_bytes(folder)) is not None:
            device = folder.stat().st_dev
            on_root = device == os.stat("/").st_dev
            disks.setdefault(device, {"path": str(folder), "free": free, "on_root": on_root})
    return list(disks.values())


def read_shared_memory() -> SharedMemory | None:
    if not _SHM.is_dir() or not os.access(_SHM, os.W_OK):
        return None
    return {"total": shutil.disk_usage(_SHM).total, "free": free_bytes(_SHM)}


def read_memory_facts() -> MemoryFacts:
    cgroup = memory_cgroup()
    limits = []
    for folder in cgroup:
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # `max` is no limit
                limits.append(int((folder / name).read_text()))
    kilobytes = re.search(r"MemTotal: +(\d+)", read_text("/proc/meminfo"))
    return {
        "total": int(kilobytes[1]) * 1024 if kilobytes else None,
        "limit": min(limits, default=None),
        "oom_kills": read_memory(cgroup).oom_kills,
    }
