"""The signals that end a run or a queued launch: who sent them, and whether the job got one."""

from __future__ import annotations

import os
import select
import shutil
import signal
import time
from collections.abc import Callable
from typing import Literal

from ..system.detached import fork_detached
from ..system.systemd import shutting_down
from .stopping import STOP_SIGNAL

# Signals this close together have one sender. In a shutdown, tmux's SIGHUP may precede SIGTERM.
TOGETHER = 0.5

# "stop" is a dflashctl command, SIGINT is Ctrl-C in the pane, and SIGHUP is `tmux kill-session`.
Cause = Literal["stop", "SIGINT", "SIGHUP", "SIGTERM", "shutdown"]
ON_PURPOSE = ("stop", "SIGINT", "SIGHUP")


class Signals:
    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self._on_signal = on_signal
        self.stopping_since: float | None = None  # the time of the latest signal
        self.began, self._first = 0.0, 0
        self._cause: Cause | None = None
        for number in (STOP_SIGNAL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._handle)
        for number in (signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, lambda *_: None)

    def stopping(self) -> bool:
        return self.stopping_since is not None

    def cause(self) -> Cause | None:
        """Return why the run is to end, if it is. The first reason stands."""
        if self._cause or not self.stopping():
            return self._cause
        if self._first in (STOP_SIGNAL, signal.SIGINT):
            self._cause = "stop" if self._first == STOP_SIGNAL else "SIGINT"
            return self._cause
        time.sleep(max(0, self.began + TOGETHER - time.monotonic()))
        if shutting_down():
            self._cause = "shutdown"
        else:
            self._cause = "SIGTERM" if self._first == signal.SIGTERM else "SIGHUP"
        return self._cause

    def _handle(self, number: int, _: object) -> None:
        now = time.monotonic()
        if not self.stopping():
            self._first, self.began = number, now
        elif (self._first, number) == (signal.SIGHUP, signal.SIGTERM) and not self._cause:
            self._first = number
        self.stopping_since = now
        self._on_signal()


class Witness:
    """An idle process beside the job, which dies of a SIGTERM that goes to all of them.

    Many programs exit without saving at a second SIGTERM, so the supervisor must not add its own.
    """

    def __init__(self) -> None:
        """Call this before the supervisor becomes a subreaper, so it is no part of the run."""
        reading, self._pipe = os.pipe()
        # `cat` ends with the supervisor, takes little memory, and is missed by `pkill python`.
        cat = shutil.which("cat", path=os.defpath) or "/bin/cat"
        fork_detached(lambda: os.execve(cat, ["cat"], {}), reading)
        os.close(reading)
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLERR)
        self._died_at: float | None = None

    def died_at(self) -> float | None:
        """Return the monotonic time of the first call that found it dead."""
        if self._died_at is None and self._poll.poll(0):
            self._died_at = time.monotonic()
        return self._died_at
