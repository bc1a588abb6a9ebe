"""What a log says of its job: the last progress, the threads that died, the last exception."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypedDict

from ..messages import Progress
from ..text import redact
from .progress import NO_PROGRESS, may_hold_progress, parse_progress
from .reader import LogReader, split_lines
from .tracebacks import Tracebacks, may_hold_traceback

_MOST_THREADS = 100
_LONGEST_MESSAGE = 500
# Of a piece of the log, only the last progress lines are read.
_READINGS = 10


class Crash(TypedDict):
    line: int
    thread: str | None
    exception: str | None


class Snapshot(TypedDict):
    """Enough to go on reading from `offset`."""

    offset: int
    lines: int
    progress: Progress
    first_progress: float | None
    last_progress: float | None
    dead_threads: list[Crash]
    last_exception: Crash | None


def _blank() -> Snapshot:
    return {
        "offset": 0,
        "lines": 0,
        "progress": NO_PROGRESS.copy(),
        "first_progress": None,
        "last_progress": None,
        "dead_threads": [],
        "last_exception": None,
    }


class Health:
    def __init__(
        self,
        locate: Callable[[], Path],
        snapshot: Snapshot | None = None,
        secrets: Sequence[str] = (),
    ) -> None:
        self.seen = snapshot or _blank()
        self.tracebacks = Tracebacks()
        self._reader = LogReader(locate, self.seen["offset"])
        self._secrets = secrets
        self._unfinished = ""

    def catch_up(self, final: bool = False, on_text: Callable[[str], None] | None = None) -> None:
        for text in self._reader.read(final):
            if self._reader.restarts:
                self._reader.restarts = self.seen["lines"] = 0
            self._scan_tracebacks(text)
            self._scan_progress(text)
            if on_text:
                on_text(text)
        self.seen["offset"] = self._reader.offset
        # A bar's newest frame has no line end until the next one is drawn.
        if (unfinished := self._reader.unfinished()) != self._unfinished:
            self._unfinished = unfinished
            self._scan_progress(unfinished + "\r")

    def snapshot(self) -> Snapshot | None:
        """None in the middle of a traceback, where another reader could not take over."""
        return None if self.tracebacks.unfinished else copy.deepcopy(self.seen)

    def _scan_progress(self, text: str) -> None:
        if not may_hold_progress(text):
            return
        newest_first = (parse_progress(line) for line, _ in reversed(list(split_lines(text))))
        for reading in reversed(list(islice(filter(None, newest_first), _READINGS))):
            self.seen["progress"] = {**self.seen["progress"], **reading}
            self.seen["last_progress"] = time.time()
            self.seen["first_progress"] = self.seen["first_progress"] or time.time()

    def _scan_tracebacks(self, text: str) -> None:
        number = self.seen["lines"] + 1
        self.seen["lines"] += text.count("\n")
        if self.tracebacks.idle and not may_hold_traceback(text):
            return
        dead = self.seen["dead_threads"]
        for line, is_frame in split_lines(text):
            placement = self.tracebacks.place(line)
            for thread in placement.threads[: _MOST_THREADS - len(dead)]:
                dead.append({"line": number, "thread": thread, "exception": None})
            if placement.exception:
                exception = redact(placement.exception, self._secrets)[:_LONGEST_MESSAGE]
                thread_name = placement.exception_of
                crash = next((c for c in reversed(dead) if c["thread"] == thread_name), None)
                if crash:
                    crash["exception"] = exception
                else:
                    self.seen["last_exception"] = Crash(
                        line=number, thread=None, exception=exception
                    )
            number += not is_frame
