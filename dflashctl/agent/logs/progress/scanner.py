"""Pass the lines of a log to the parser and the tracker, and skip those that add nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from ..patterns import PatternTimeout, compile_pattern, time_limit
from .parser import Parser, Reading, custom_parser, may_hold_progress, parse_progress
from .tracker import ProgressTracker

_NOT_FINITE = rb"loss[a-z_]{0,5}\W{0,5}(?:tensor\()?(?:nan|inf(?!o))|norm\W{0,5}(?:nan|inf(?!o))"
_NOT_FINITE_ANYWHERE = rb"nan|inf(?!o)"
# In a stretch of ordinary lines, only this many of the last progress lines are parsed.
_READINGS = 10
_TAIL = 4096
_TRIES = 200


class ProgressScanner:
    def __init__(self, pattern: str | None, secrets: Sequence[str] = ()) -> None:
        self.pattern_too_slow = False
        self._custom = custom_parser(compile_pattern(pattern)) if pattern else None
        # Lines whose shape matches this must go to `line`, one at a time.
        self.not_finite = _NOT_FINITE_ANYWHERE if pattern else _NOT_FINITE

    def stretch(
        self,
        tracker: ProgressTracker,
        text: str,
        now: float | None,
        shapes: list[bytes] | None = None,
    ) -> None:
        """Read whole lines that hold no error. `shapes` are theirs, if already computed."""
        if text and (self._custom or may_hold_progress(text)):
            for reading in self._limited(lambda parse: _last_readings(text, parse)):
                tracker.note(reading, now)

    def line(
        self,
        tracker: ProgressTracker,
        line: str,
        now: float | None,
        number: int,
        is_error: Callable[[], bool],
    ) -> None:
        """Read one line. An error message that mentions its step does not count as progress."""
        reading: Reading = self._limited(lambda parse: parse(line))
        if reading and (reading.get("bar") or not is_error()):
            tracker.note(reading, now, number)

    def peek(self, tracker: ProgressTracker, unfinished: str, now: float, number: int) -> None:
        """Read an unfinished line, such as the newest frame of a progress bar."""
        reading = self._limited(lambda parse: parse(unfinished)) if unfinished else None
        if reading and ("step" in reading or "aside" in reading):
            tracker.note(reading, now, number)

    def _limited(self, work: Callable[[Parser], Any]) -> Any:
        if self._custom and not self.pattern_too_slow:
            try:
                with time_limit():
                    return work(self._custom)
            except PatternTimeout:
                self.pattern_too_slow = True
        return work(parse_progress)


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
