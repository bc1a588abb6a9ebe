"""Pass the job from `launch` to its supervisor over an abstract Unix socket.

The job's environment holds secrets, so it goes through no file, command line or tmux state. Anyone
can see such a socket's name, so each end asks the kernel who the other is.
"""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from ..common.messages import Place, Policy
from ..common.protocol import Channel
from ..system.surroundings import take_after

_TIMEOUT = 30

Timeout = socket.timeout  # not yet TimeoutError on Python 3.9


class Job(TypedDict):
    argv: list[str]
    env: dict[str, str]
    env_file: str | None
    secrets: list[str]
    stop_timeout: float
    policy: Policy
    place: Place
    hook: str | None  # the folder that holds sitecustomize.py


@contextmanager
def listening(run_id: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(run_id))
        listener.listen()
        listener.settimeout(_TIMEOUT)
        yield listener


@contextmanager
def accept(listener: socket.socket, pid: int) -> Iterator[Channel]:
    """Wait for the process with this pid to connect, and yield a channel to it."""
    while True:
        with listener.accept()[0] as peer:
            if credentials(peer)[0] == pid:
                peer.settimeout(_TIMEOUT)
                yield Channel(peer.recv, peer.sendall)
                return


@contextmanager
def connect(run_id: str) -> Iterator[Channel]:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(_address(run_id))
        pid, user, _ = credentials(peer)
        if user != os.getuid():
            raise PermissionError("another user offered the job")
        take_after(pid)
        yield Channel(peer.recv, peer.sendall)


def _address(run_id: str) -> str:
    return f"\0dflashctl-{run_id}"


def credentials(peer: socket.socket) -> tuple[int, ...]:
    """Return the pid, uid and gid of the process at the other end."""
    return struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
