"""The log analyzer behind every verdict: it tracks the progress and the errors in a log's text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from ..common.secrets import KNOWN
from ..common.text import redact
from . import floods, overflow
from .error_events import ErrorEvents, Moment
from .prefilter import Prefilter
from .progress.scanner import ProgressScanner
from .progress.tracker import ProgressTracker
from .quotes import ends_in_a_sample
from .reader import RESTART_LINE
from .signatures import HINT_PATTERN, HINTS, LOOSE_HINTS, RARE_HINTS, identify, may_be_fatal
from .tracebacks import DEATH_MARKS, MARKS, Tracebacks

_RESTART = re.compile(re.escape(RESTART_LINE) + r"\d+ of \d+")
_OUTSIDE_AN_EXCEPTION = rb"(?m)^(?!.*(?:error|exception):).*?(?:%s)"
_ENDING = 600


class LogAnalyzer:
    def __init__(self, pattern: str | None = None, secrets: Sequence[str] = KNOWN) -> None:
        self.tracker, self.errors, self.tracebacks = ProgressTracker(), ErrorEvents(), Tracebacks()
        self.lines = 0
        self.ending = ""
        self.scanner = ProgressScanner(pattern, secrets)
        # False when the supervisor says where each attempt begins, since a job can print anything.
        self.trusts_restart_lines = True
        self._secrets = secrets
        self._prefilter = Prefilter(
            [*HINTS, *MARKS, overflow.HINT, RESTART_LINE],
            [HINT_PATTERN, self.scanner.not_finite],
            LOOSE_HINTS,
            may_be_fatal,
        )

    def feed(self, text: str, now: float | None = None) -> None:
        """Analyze whole lines that arrived at the time `now`."""
        self.tracker.last_output = now
        for part, in_full in self._parts(text):
            if in_full:
                self._read(part, now)
            else:
                self._skim(part, now)
            self.ending = (self.ending + self._masked_before(part, len(part)))[-_ENDING:]
        self.errors.forget_before(self.lines - floods.LAST_LINES)

    def peek(self, unfinished: str, now: float) -> None:
        """Read progress from an unfinished line, such as the newest frame of a progress bar."""
        self.scanner.peek(self.tracker, unfinished, now, self.lines + 1)

    def begin_attempt(self) -> None:
        """Forget the errors so far, because the job starts again."""
        self.tracker, self.errors = self.tracker.after_restart(), ErrorEvents()
        self.tracebacks = Tracebacks()

    def _parts(self, text: str) -> Iterable[tuple[str, bool]]:
        """Return the parts of a piece, each with whether it must be read in full."""
        flooded_at = self.errors.flooded_at
        # A restart ends the flood, so what follows it counts again.
        if flooded_at is None or text.count("\n") <= floods.WINDOW or RESTART_LINE in text:
            return [(text, True)]
        last = max([flooded_at, *(e["last_line"] for e in self.errors.found if e["fatal"])])
        rare = self._rare_lines.suspects(text.replace("\r", " "))
        return floods.parts(text, rare, last + floods.LAST_LINES - self.lines)

    @cached_property
    def _rare_lines(self) -> Prefilter:
        """A filter for the lines that count wherever they stand in a flood."""
        return Prefilter(
            [*RARE_HINTS, overflow.HINT],
            [_OUTSIDE_AN_EXCEPTION % self.scanner.not_finite],
            DEATH_MARKS,
            lambda line: self.errors.has_room_for_a_death("Exception in thread" in line),
        )

    def _skim(self, text: str, now: float | None) -> None:
        """Read only the progress between the errors of a flood."""
        errors = self._prefilter.candidates(text)
        lines = text.replace("\r", "\n").split("\n")
        errors |= {at + 1 for at in errors if '  File "' in lines[at]}  # the code under a frame
        others = "".join([f"{line}\n" for at, line in enumerate(lines[:-1]) if at not in errors])
        self.scanner.stretch(self.tracker, others, now)
        self.lines += text.count("\n")
        self.tracebacks = Tracebacks(serial=self.tracebacks.serial)

    def _read(self, text: str, now: float | None) -> None:
        suspects = self._prefilter.suspects(text)
        if not suspects and self.tracebacks.idle:
            shapes = self._prefilter.shapes
            self.lines += text.count("\n") if "\r" in text else len(shapes) - 1
            self.scanner.stretch(self.tracker, text, now, shapes, self._prefilter.distinct)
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
                    in_sample = index == suspect and self._in_sample(line, text, start)
                    self._inspect(line, index == suspect, in_sample, now)
                self.lines += text[end] == "\n"
                index, start = index + 1, end + 1

    def _in_sample(self, line: str, text: str, start: int) -> bool:
        """Whether the line at `start` claims a death, within a sample of several lines."""
        if not any(map(line.__contains__, DEATH_MARKS)):
            return False
        before = self.ending + self._masked_before(text, start)
        return ends_in_a_sample(before[-_ENDING:])

    def _inspect(self, line: str, suspect: bool, in_sample: bool, now: float | None) -> None:
        if self.trusts_restart_lines and _RESTART.match(line):
            self.begin_attempt()
            return
        line = redact(line, self._secrets)
        placement = self.tracebacks.place(line, self.lines + 1, in_sample)
        # A traceback's first line may be glued to a bar.
        if not placement.inside or (placement.new_block and not line.startswith("Traceback")):
            self.scanner.line(
                self.tracker,
                line,
                now,
                self.lines + 1,
                lambda: suspect and bool(identify(placement.body)),
            )
        if suspect or placement.inside:
            at = Moment(self.lines + 1, self.tracker.headway, now, self.tracker.finished)
            self.errors.note(line, placement, self.tracebacks, at)

    def _scan_for_progress(self, text: str, now: float | None, shapes: list[bytes]) -> None:
        self.lines += text.count("\n")
        self.scanner.stretch(self.tracker, text, now, shapes)

    def _masked_before(self, text: str, end: int) -> str:
        """Return the last lines before `end`. They are whole, since half a secret is not found."""
        start = max(0, end - 8 * _ENDING)
        start = text.rfind("\n", 0, start) + 1 if self._secrets else start
        return redact(text[start:end], self._secrets)
