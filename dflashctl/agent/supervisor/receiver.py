"""Receive the facts that the hook sends from each Python of the job. See hook/facts.py."""

from __future__ import annotations

import json
import os
import resource
import select
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..hook.facts import MAX_PACKET_BYTES
from ..system.processes import Process
from .handoff import credentials

_BACKLOG = 4096
# A job that floods the socket must not keep the supervisor from its other work.
_SECONDS_FOR_ONE_READ = 0.2
_SPARE_DESCRIPTORS = 100
# The supervisor may note a step, or a process's start or end, this long after it happened.
POLL_DELAY = 0.3


@dataclass(eq=False)
class Sender:
    """One Python process of the job."""

    process: Process | None  # None if it ended before it was seen
    connected_at: float
    closed_at: float | None = None
    rank: int | None = None
    nested: bool = False
    stepped: bool = False
    joined_late: bool = False  # the job had already stepped when this process began
    activity: str | None = None
    sigterm_at: float | None = None  # when its own handler last got SIGTERM

    def ran_at(self, moment: float) -> bool:
        return self.connected_at - POLL_DELAY < moment < (self.closed_at or moment) + POLL_DELAY


class Receiver:
    def __init__(self) -> None:
        self.name = f"dflashctl-facts-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(_BACKLOG)
        self._poll = select.poll()
        self._peers: dict[int, tuple[socket.socket, Sender]] = {}

    @property
    def senders(self) -> list[Sender]:
        return [sender for _, sender in self._peers.values()]

    def read(self, now: float) -> Iterator[tuple[Sender, Any]]:
        """Yield each fact that has arrived with its sender, and None when a sender has ended."""
        self._accept(now)
        deadline = time.process_time() + _SECONDS_FOR_ONE_READ
        while time.process_time() < deadline and (ready := self._poll.poll(0)):
            for number, _ in ready:
                peer, sender = self._peers[number]
                packet, facts = b"", []
                with suppress(OSError, ValueError, TypeError, RecursionError):
                    packet = peer.recv(MAX_PACKET_BYTES)
                    facts = [fact for fact in json.loads(packet) if isinstance(fact, dict)]
                if {"kind": "sigterm"} in facts:
                    sender.sigterm_at = now
                yield from ((sender, fact) for fact in facts)
                if not packet:
                    self._poll.unregister(number)
                    del self._peers[number]
                    peer.close()
                    sender.closed_at = now
                    yield sender, None

    def _accept(self, now: float) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        with suppress(OSError):
            while True:
                peer = self._listener.accept()[0]
                pid, user, _ = credentials(peer)
                # Anyone can connect to such a socket, and a fact can stop the job.
                if user != os.getuid() or len(self._peers) >= limit:
                    peer.close()
                    continue
                peer.setblocking(False)
                self._poll.register(peer, select.POLLIN)
                self._peers[peer.fileno()] = (peer, Sender(Process.find(pid), now))
