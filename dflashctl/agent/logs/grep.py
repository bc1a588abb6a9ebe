"""Pick the lines of a log that `watch` shows: those that match, with their whole tracebacks."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .tracebacks import Tracebacks, may_hold_traceback

_MAX_TRACEBACK_LINES = 2000


class Shown(NamedTuple):
    lines: list[str]
    continues: bool = False  # more of the traceback that was shown last
    is_frame: bool = False
    in_traceback: bool = False


class Filter:
    def __init__(self, patterns: Sequence[re.Pattern[str]]) -> None:
        self._patterns = patterns
        self.tracebacks = Tracebacks()
        # The lines of the current traceback, held back until one matches.
        self._held: deque[str] = deque(maxlen=_MAX_TRACEBACK_LINES)
        self._gap: list[str] = []  # later lines, which a chained exception may claim
        self._showing = False

    def pass_over(self, text: str) -> str:
        """Skip whole lines with no match, and return those that a later match may still show."""
        if not self.tracebacks.idle and self._showing:
            return text
        if self.tracebacks.idle and not may_hold_traceback(text):
            return ""
        lines = text.rsplit("\n", _MAX_TRACEBACK_LINES + 1)
        if len(lines) <= _MAX_TRACEBACK_LINES + 1:
            return text
        self.tracebacks, self._showing = Tracebacks(), False
        self._held.clear()
        self._gap.clear()
        return text[len(lines[0]) + 1 :]

    def feed(self, line: str, is_frame: bool = False, force: bool = False) -> Shown | None:
        placement = self.tracebacks.place(line)
        if self._showing and placement.inside and not (placement.new_block or self._gap):
            return Shown([line], True, False, True)
        matches = force or not self._patterns or any(p.search(line) for p in self._patterns)
        if not placement.inside:
            if matches:
                return Shown([line], is_frame=is_frame)
            if not self.tracebacks.idle:
                self._gap.append(line)
            return None
        if placement.new_block:
            self._held.clear()
            self._showing = False
        if placement.rejoins:
            self._held.extend(self._gap)
        self._gap.clear()
        self._held.append(line)
        if not (matches or self._showing):
            return None
        shown = Shown(list(self._held), continues=self._showing, in_traceback=True)
        self._held.clear()
        self._showing = True
        return shown


class Tail:
    """The last `count` entries shown. A traceback is one entry, and so are a bar's frames."""

    def __init__(self, count: int) -> None:
        self._entries: deque[list[str]] = deque(maxlen=count)
        self._traceback: list[str] = []
        self._after_frame = False
        self.total = 0

    def add(self, shown: Shown) -> None:
        if shown.continues:
            if len(self._traceback) < _MAX_TRACEBACK_LINES:
                self._traceback += shown.lines
            return
        if self._after_frame and shown.is_frame and self._entries:
            self._entries.pop()
        else:
            self.total += 1
        self._entries.append(shown.lines)
        self._after_frame = shown.is_frame
        if shown.in_traceback:
            self._traceback = shown.lines

    def lines(self) -> list[str]:
        return [line for entry in self._entries for line in entry]
