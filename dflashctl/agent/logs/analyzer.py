"""The log analyzer behind every verdict: it tracks the progress and the errors in a log's text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..common.text import redact
from .error_events import ErrorEvents, Moment
from .prefilter import Prefilter
from .progress.scanner import ProgressScanner
from .progress.tracker import ProgressTracker
from .reader import RESTART_LINE
from .signatures import HINTS, identify
from .tracebacks import MARKS, Tracebacks

_RESTART = re.compile(re.escape(RESTART_LINE) + r"\d+ of \d+")
_ENDING = 600


class LogAnalyzer:
    def __init__(self, pattern: str | None = None, secrets: Sequence[str] = ()) -> None:
        self.tracker, self.errors, self.tracebacks = ProgressTracker(), ErrorEvents(), Tracebacks()
        self.lines = 0
        self.ending = ""
        self.scanner = ProgressScanner(pattern, secrets)
        # False when the supervisor says where each attempt begins, since a job can print anything.
        self.trusts_restart_lines = True
        self._secrets = secrets
        self._prefilter = Prefilter([*HINTS, *MARKS, RESTART_LINE], self.scanner.not_finite)

    def feed(self, text: str, now: float | None = None) -> None:
        """Analyze whole lines that arrived at the time `now`."""
        self.tracker.last_output = now
        self.ending = (self.ending + self._mask(text[-8 * _ENDING :]))[-_ENDING:]
        suspects = self._prefilter.suspects(text)
        if not suspects and self.tracebacks.idle:
            self._scan_for_progress(text, now, self._prefilter.shapes)
            return
        lines = text.replace("\r", "\n").split("\n")[:-1]
        index = start = 0  # the number and offset of the next line to analyze
        for suspect in [*sorted(suspects), len(lines)]:
            while index <= suspect and index < len(lines):
                if index < suspect and self.tracebacks.idle:
                    end = start + sum(map(len, lines[index:suspect])) + suspect - index
                    shapes = self._prefilter.shapes[index:suspect]
                    self._scan_for_progress(text[start:end], now, shapes)
                    index, start = suspect, end
                    continue
                line, end = lines[index], start + len(lines[index])
                if line or text[end] == "\n":
                    self._inspect(line, index == suspect, now)
                self.lines += text[end] == "\n"
                index, start = index + 1, end + 1

    def peek(self, unfinished: str, now: float) -> None:
        """Read progress from an unfinished line, such as the newest frame of a progress bar."""
        self.scanner.peek(self.tracker, unfinished, now, self.lines + 1)

    def begin_attempt(self) -> None:
        """Forget the errors so far, because the job starts again."""
        self.tracker, self.errors = self.tracker.after_restart(), ErrorEvents()
        self.tracebacks = Tracebacks()

    def _inspect(self, line: str, suspect: bool, now: float | None) -> None:
        if self.trusts_restart_lines and _RESTART.match(line):
            self.begin_attempt()
            return
        line = self._mask(line)
        placement = self.tracebacks.place(line)
        # A traceback's first line may be glued to a bar.
        if not placement.inside or placement.opens:
            self.scanner.line(
                self.tracker,
                line,
                now,
                self.lines + 1,
                lambda: suspect and bool(identify(placement.body)),
            )
        if suspect or placement.inside:
            at = Moment(self.lines + 1, self.tracker.headway, now)
            self.errors.note(line, placement, self.tracebacks, at)

    def _scan_for_progress(self, text: str, now: float | None, shapes: list[bytes]) -> None:
        self.lines += text.count("\n")
        self.scanner.stretch(self.tracker, text, now, shapes)

    def _mask(self, text: str) -> str:
        return redact(text, self._secrets)
