"""Find out why a command on the host has fallen silent, and end a wait that leads nowhere.

Silence alone is no failure, since `exec sleep` and a slow `stop` are silent too. It only makes the
watchdog ask the machine outside the container. The ssh transports notice a dead peer themselves.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.protocol import HEARTBEAT_SECONDS
from dflashctl.host.machine import Machine
from dflashctl.host.proxmox.pct import Frozen
from dflashctl.host.transport import Command

A = TypeVar("A")
R = TypeVar("R")

_SILENCE = 3 * HEARTBEAT_SECONDS
_TICK = 0.25
_MIN_PAUSE, _MAX_PAUSE = 1.0, 10.0  # between two probes
# A command that is under way has more to lose, so it waits longer for a thaw.
_TIMEOUTS_ONCE_STARTED = 3


class Watchdog:
    """A command's streams, under watch. Its owner sets `started` once the command has answered."""

    def __init__(self, machine: Machine, command: Command) -> None:
        self.machine, self.command = machine, command
        self.started = False
        self.error: HostError | None = None  # why the command was abandoned
        self._frozen: Frozen | None = None
        self._waits: dict[int, float] = {}  # when each thread began its read or write

    def read(self, size: int) -> bytes:
        return self._timed(self.command.read, size)

    def write(self, data: bytes) -> None:
        self._timed(self.command.write, data)

    @contextmanager
    def watching(self, timeout: float = math.inf) -> Iterator[None]:
        """Abandon the command if this block outlasts `timeout`, or waits for what cannot come."""
        over = threading.Event()
        # A probe can hang just as the command does, so it does not keep the time.
        threading.Thread(target=self._keep_time, args=(over, timeout), daemon=True).start()
        threading.Thread(target=self._probe, args=(over,), daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _timed(self, call: Callable[[A], R], argument: A) -> R:
        self._waits[threading.get_ident()] = time.monotonic()
        try:
            return call(argument)
        finally:
            del self._waits[threading.get_ident()]

    def _silence(self) -> float:
        now = time.monotonic()
        return now - min(self._waits.copy().values(), default=now)

    def _keep_time(self, over: threading.Event, timeout: float) -> None:
        began = time.monotonic()
        while not over.wait(_TICK):
            now, silence = time.monotonic(), self._silence()
            late = now > began + timeout
            if late or (now > self.machine.deadline and silence > _SILENCE):
                self._give_up(self._frozen or self._no_answer(timeout if late else silence))
                return

    def _no_answer(self, seconds: float) -> HostError:
        return HostError(
            f"{self.machine.name} gave no answer in {seconds:.0f} s",
            "check that it is up, and that no start-up file or forced command holds this up: "
            + self.machine.as_typed("true"),
        )

    def _probe(self, over: threading.Event) -> None:
        machine, frozen_at = self.machine, 0.0
        while not over.wait(self._pause()):
            if self.started and not machine.pct:
                return  # only a container can freeze
            if self._silence() < _SILENCE:
                self._frozen = None
                continue
            obstacle = machine.find_obstacle()
            if over.is_set():
                return
            if not isinstance(obstacle, Frozen):
                self._frozen = None
                if obstacle and not self.started:
                    self._give_up(obstacle)
                    return
                continue
            patience = machine.connect_timeout * (_TIMEOUTS_ONCE_STARTED if self.started else 1)
            if not self._frozen:
                self._frozen = obstacle = machine.explain_freeze()
                frozen_at = time.monotonic() - _SILENCE
                machine.notice(f"{obstacle.message}; waiting up to {patience:g} s for it to thaw")
            if time.monotonic() > frozen_at + patience and not over.is_set():
                self._give_up(self._frozen)
                return

    def _pause(self) -> float:
        """Probe less often as a harmless silence grows, such as that of a long pip install."""
        slower = 0 if self._frozen else min(self._silence() / _SILENCE, _MAX_PAUSE)
        return max(_MIN_PAUSE, slower)

    def _give_up(self, error: HostError) -> None:
        self.error = error
        self.command.abandon()
