"""The log analyzer behind every verdict: it tracks progress and errors, and can be resumed."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path
from typing import Any

from ..common.text import redact
from .error_events import ErrorEvents, Moment, new_event
from .patterns import PatternTimeout, compile_pattern, time_limit
from .prefilter import Prefilter
from .progress import Parser, custom_parser, may_hold_progress, parse_progress
from .progress_tracker import ProgressTracker, no_progress
from .reader import LogReader
from .signatures import HINTS, identify
from .tracebacks import MARKS, Tracebacks

SNAPSHOT_FORMAT = 2
# The supervisor writes this line before each restart. Errors before it no longer count.
RESTART_LINE = "dflashctl: restart "

_RESTART = re.compile(re.escape(RESTART_LINE) + r"\d+ of \d+")
_NOT_FINITE = rb"loss[a-z_]{0,5}\W{0,5}(?:tensor\()?(?:nan|inf(?!o))|norm\W{0,5}(?:nan|inf(?!o))"
_NOT_FINITE_ANYWHERE = rb"nan|inf(?!o)"
# In a stretch of ordinary lines, only this many of the last progress lines are parsed.
_READINGS = 10
_ENDING = 600
_TAIL = 4096
_TRIES = 200


class LogAnalyzer:
    def __init__(self, pattern: str | None = None, secrets: Sequence[str] = ()) -> None:
        self.tracker, self.errors, self.tracebacks = ProgressTracker(), ErrorEvents(), Tracebacks()
        self.lines = 0
        self.ending = ""
        self.pattern_too_slow = False
        self._custom = custom_parser(compile_pattern(pattern)) if pattern else None
        self._secrets = secrets
        not_finite = _NOT_FINITE_ANYWHERE if pattern else _NOT_FINITE
        self._prefilter = Prefilter([*HINTS, *MARKS, RESTART_LINE], not_finite)

    def feed(self, text: str, now: float | None = None) -> None:
        """Analyze whole lines that arrived at the time `now`."""
        self.tracker.last_output = now
        self.ending = (self.ending + self._mask(text[-8 * _ENDING :]))[-_ENDING:]
        suspects = self._prefilter.suspects(text)
        if not suspects and self.tracebacks.idle:
            self._scan_for_progress(text, now)
            return
        lines = text.replace("\r", "\n").split("\n")[:-1]
        index = start = 0  # the number and offset of the next line to analyze
        for suspect in [*sorted(suspects), len(lines)]:
            while index <= suspect and index < len(lines):
                if index < suspect and self.tracebacks.idle:
                    end = start + sum(map(len, lines[index:suspect])) + suspect - index
                    self._scan_for_progress(text[start:end], now)
                    index, start = suspect, end
                    continue
                line, end = lines[index], start + len(lines[index])
                if line or text[end] == "\n":
                    self._inspect(line, index == suspect, now)
                self.lines += text[end] == "\n"
                index, start = index + 1, end + 1

    def peek(self, unfinished: str, now: float) -> None:
        """Read progress from an unfinished line, such as the newest frame of a progress bar."""
        reading = self._limited(lambda parse: parse(unfinished)) if unfinished else None
        if reading and ("step" in reading or "aside" in reading):
            self.tracker.note(reading, now, self.lines + 1)

    def _inspect(self, line: str, suspect: bool, now: float | None) -> None:
        if _RESTART.match(line):
            self.tracker, self.errors = self.tracker.after_restart(), ErrorEvents()
            self.tracebacks = Tracebacks()
            return
        line = self._mask(line)
        placement = self.tracebacks.place(line)
        # A traceback's first line may be glued to a bar.
        if not placement.inside or placement.opens:
            reading = self._limited(lambda parse: parse(line))
            # An error message that mentions its step does not count as progress.
            if reading and (reading.get("bar") or not suspect or not identify(placement.body)):
                self.tracker.note(reading, now, self.lines + 1)
        if suspect or placement.inside:
            at = Moment(self.lines + 1, self.tracker.headway, now)
            self.errors.note(line, placement, self.tracebacks, at)

    def _scan_for_progress(self, text: str, now: float | None) -> None:
        self.lines += text.count("\n")
        if text and (self._custom or may_hold_progress(text)):
            for reading in self._limited(lambda parse: _last_readings(text, parse)):
                self.tracker.note(reading, now)

    def _limited(self, work: Callable[[Parser], Any]) -> Any:
        if self._custom and not self.pattern_too_slow:
            try:
                with time_limit():
                    return work(self._custom)
            except PatternTimeout:
                self.pattern_too_slow = True
        return work(parse_progress)

    def _mask(self, text: str) -> str:
        return redact(text, self._secrets)


def _last_readings(text: str, parse: Parser) -> list[Any]:
    """Return the last readings, preceded by the last one with a loss if they have none."""
    # The last few lines are usually enough, which saves splitting the rest.
    for part, cut in ((text[-_TAIL:], len(text) > _TAIL), (text, False)):
        lines = part.replace("\r", "\n").split("\n")[cut:]
        readings = list(islice(filter(None, map(parse, reversed(lines))), _READINGS))
        if len(readings) == _READINGS and any("loss" in reading for reading in readings):
            return readings[::-1]
        if not cut:
            break
    if not any("loss" in reading for reading in readings):
        stating = [index for index, line in enumerate(lines) if "oss" in line][-_TRIES:]
        last = next((index for index in reversed(stating) if "loss" in parse(lines[index])), None)
        if last is not None:
            readings += filter(None, map(parse, reversed(lines[max(0, last - 2) : last + 1])))
    return readings[::-1]


class FileAnalyzer(LogAnalyzer):
    """A LogAnalyzer that follows a growing file."""

    def __init__(
        self,
        locate: Callable[[], Path],
        snapshot: dict[str, Any] | None = None,
        pattern: str | None = None,
        secrets: Sequence[str] = (),
    ) -> None:
        super().__init__(pattern, secrets)
        self.reader = LogReader(locate)
        self._following = False
        self._unfinished = ""
        if snapshot:
            self.reader = LogReader(locate, snapshot["offset"], snapshot.get("mark"))
            self.lines = snapshot["lines"]
            known = {
                f.name: snapshot[f.name] for f in fields(ProgressTracker) if f.name in snapshot
            }
            self.tracker = ProgressTracker(
                **known | {"progress": no_progress() | snapshot["progress"]}
            )
            if "troubles" in snapshot:
                self.errors = ErrorEvents(**snapshot["troubles"])
                self.tracebacks = Tracebacks(**snapshot["tracebacks"])
                self.pattern_too_slow = snapshot["pattern_too_slow"]
                self.ending = snapshot["ending"]
            else:
                self._adopt_format_1(snapshot)

    def catch_up(self, final: bool = False, on_text: Callable[[str], None] | None = None) -> None:
        now = time.time()
        for text in self.reader.read(final):
            if self.reader.restarts:
                self.reader.restarts = self.lines = 0
                self.tracebacks = Tracebacks(serial=self.tracebacks.serial)
            self.feed(text, self._arrival(now))
            if on_text:
                on_text(text)
        if (unfinished := self.reader.unfinished()) != self._unfinished:
            self._unfinished, self.tracker.last_output = unfinished, self._arrival(now)
            self.peek(unfinished, self._arrival(now))
        self._following = True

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
            "pattern_too_slow": self.pattern_too_slow,
        }

    def _arrival(self, now: float) -> float:
        """Return when new text arrived. On the first read, that is the file's modification time."""
        return now if self._following else min(now, self.reader.modified)

    def _adopt_format_1(self, snapshot: dict[str, Any]) -> None:
        self.tracker.moved = self.tracker.last_output = self.tracker.last_progress
        for crash in filter(None, [*snapshot["dead_threads"], snapshot["last_exception"]]):
            message = crash["exception"] or ""
            known = identify(message)
            kind = known[0].id if known else None
            event = new_event(kind, message, None, Moment(crash["line"], 0, None))
            event["thread"], event["fatal"] = crash["thread"], bool(crash["thread"])
            self.errors.found.append(event)
