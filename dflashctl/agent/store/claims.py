"""Claims on GPUs, and places in the queue for them, which every user of the host can see.

Workspaces are private, so a claim is a read lock on one byte of a file that anyone can open. It
needs no disk space, ends with its process, is not inherited by children, and stays within one
container. A process does not see its own claims.
"""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

# Byte N stands for GPU N, and byte _PICKED + N says that it was picked as a free one. From _QUEUE
# on, each byte stands for a place in the queue.
_PICKED, _QUEUE = 4096, 8192
_FLOCK = struct.Struct("hhqqi4x")


def claim_gpus(indexes: Iterable[int] | None, picked: bool) -> None:
    """Claim these GPUs, or with None all of them."""
    if indexes is None:
        _lock(fcntl.LOCK_SH, 0, _PICKED)
    for index in indexes or ():
        _lock(fcntl.LOCK_SH, index % _PICKED, 1)
        if picked:
            _lock(fcntl.LOCK_SH, _PICKED + index, 1)


def claimant(index: int, picked: bool = False) -> int | None:
    """Return the pid of a process that has claimed this GPU, or that was given it as a free one."""
    return _holder(_PICKED + index if picked else index, 1)


def take_place(place: int | None) -> None:
    """Wait for GPUs at this place, where lower ones go first. With None, leave the queue."""
    _lock(fcntl.LOCK_UN, _QUEUE, 0)
    if place is not None:
        _lock(fcntl.LOCK_SH, _QUEUE + place, 1)


def waiter_ahead(place: int) -> int | None:
    """Return the pid of a process that waits for GPUs at an earlier place."""
    return _holder(_QUEUE, place)


@cache
def _descriptor() -> int:
    """Open the file once, since closing any descriptor of it would drop every claim."""
    return os.open("/proc/version", os.O_RDONLY)


def _lock(operation: int, start: int, length: int) -> None:
    with suppress(OSError):  # the records still tell this user's own runs
        fcntl.lockf(_descriptor(), operation, length, start)


def _holder(start: int, length: int) -> int | None:
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(_descriptor(), fcntl.F_GETLK, asked))
    return None if kind == fcntl.F_UNLCK else int(pid)
