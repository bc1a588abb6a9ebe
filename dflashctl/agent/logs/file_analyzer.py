"""Follow a growing log file, and save or restore the state of its analysis."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..common.secrets import KNOWN
from .analyzer import LogAnalyzer
from .error_events import ErrorEvents, Moment, new_event
from .progress.tracker import ProgressTracker, no_progress
from .reader import LogReader
from .signatures import identify
from .tracebacks import Tracebacks

SNAPSHOT_FORMAT = 2
# What is still read of a backlog that has to be skipped.
_TAIL_BYTES = 1 << 18


class FileAnalyzer(LogAnalyzer):
    """A LogAnalyzer that follows a growing file."""

    def __init__(
        self,
        locate: Callable[[], Path],
        snapshot: dict[str, Any] | None = None,
        pattern: str | None = None,
        secrets: Sequence[str] = KNOWN,
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(pattern, secrets)
        self.reader = LogReader(locate)
        self.behind = False  # the last `catch_up` ran out of time
        self.skipped_at: int | None = None  # line numbers beyond this one are not known
        self._locate, self._clock = locate, clock
        self._following = False
        self._unfinished = ""
        if snapshot:
            self.reader = LogReader(locate, snapshot["offset"], snapshot.get("mark"))
            self.lines = snapshot["lines"]
            self.skipped_at = snapshot.get("skipped_at")
            known = {
                f.name: snapshot[f.name] for f in fields(ProgressTracker) if f.name in snapshot
            }
            self.tracker = ProgressTracker(
                **known | {"progress": no_progress() | snapshot["progress"]}
            )
            if "troubles" in snapshot:
                self.errors = ErrorEvents(**snapshot["troubles"])
                self.tracebacks = Tracebacks(**snapshot["tracebacks"])
                self.scanner.pattern_too_slow = snapshot["pattern_too_slow"]
                self.ending = snapshot["ending"]
            else:
                self._adopt_format_1(snapshot)

    def catch_up(
        self,
        final: bool = False,
        on_text: Callable[[str], None] | None = None,
        cpu_seconds: float = math.inf,
    ) -> None:
        """Read to the end of the file, or until the budget of CPU time is spent."""
        now, deadline = self._clock(), time.process_time() + cpu_seconds
        self.behind = False
        for text in self.reader.read(final):
            if self.reader.restarts:
                self.reader.restarts = self.lines = 0
                self.tracebacks = Tracebacks(serial=self.tracebacks.serial)
            self.feed(text, self._arrival(now))
            if on_text:
                on_text(text)
            if time.process_time() > deadline and self._backlog() > _TAIL_BYTES:
                self.behind = True
                return
        if (unfinished := self.reader.unfinished()) != self._unfinished:
            self._unfinished, self.tracker.last_output = unfinished, self._arrival(now)
            self.peek(unfinished, self._arrival(now))
        self._following = True

    def skip_backlog(self, final: bool) -> None:
        """Leave out all but the end of what is still unread, and read that."""
        skipped = max(0, self._backlog() - _TAIL_BYTES)
        self.skipped_at = self.lines if self.skipped_at is None else self.skipped_at
        self.reader = LogReader(self._locate, self.reader.offset + skipped)
        self.tracebacks, self.behind = Tracebacks(serial=self.tracebacks.serial), False
        for number, text in enumerate(self.reader.read(final)):
            self.feed(text if number else text.partition("\n")[2], self._arrival(self._clock()))

    def snapshot(self) -> dict[str, Any]:
        """Return the JSON state from which another analyzer can continue."""
        return {
            "offset": self.reader.offset,
            "mark": self.reader.mark,
            "lines": self.lines,
            **asdict(self.tracker),
            "troubles": asdict(self.errors),
            "tracebacks": asdict(self.tracebacks),
            "ending": self.ending,
            "skipped_at": self.skipped_at,
            "pattern_too_slow": self.scanner.pattern_too_slow,
        }

    def _arrival(self, now: float) -> float:
        """Return when new text arrived. On the first read, that is the file's modification time."""
        return now if self._following else now - max(0, time.time() - self.reader.modified)

    def _backlog(self) -> int:
        return self.reader.size() - self.reader.offset

    def _adopt_format_1(self, snapshot: dict[str, Any]) -> None:
        self.tracker.moved = self.tracker.last_output = self.tracker.last_progress
        for crash in filter(None, [*snapshot["dead_threads"], snapshot["last_exception"]]):
            message = crash["exception"] or ""
            known = identify(message)
            kind = known[0].id if known else None
            event = new_event(kind, message, None, Moment(crash["line"], 0, None))
            event["thread"], event["fatal"] = crash["thread"], bool(crash["thread"])
            self.errors.found.append(event)
