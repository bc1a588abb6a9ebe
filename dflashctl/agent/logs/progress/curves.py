"""Each metric against the step, from a log of any size, with bounded points and bounded work."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ...common.messages import Curves
from ...common.secrets import KNOWN
from ...common.series import Series
from ..reader import CHUNK, RESTART_LINE, LogReader
from .reading import Reading
from .scanner import ProgressScanner
from .tracker import ProgressTracker

# Of more new text than this, only the last line of each shape in each of some windows is read.
_EVERY_LINE = 256 << 10
_WINDOWS = 1000
_MIN_WINDOW = 1024
# A window longer than this is read only in part.
_MAX_WINDOW = 16 << 10
# Windows are left out, evenly, when a call would take more CPU time than this.
_CPU_SECONDS = 0.4


class CurveReader:
    def __init__(
        self,
        locate: Callable[[], Path],
        pattern: str | None,
        points: int,
        secrets: Sequence[str] = KNOWN,
    ) -> None:
        self._locate, self._points = locate, points
        self._reader = LogReader(locate)
        self._scanner = ProgressScanner(pattern, secrets, last_steps=1)
        self._tracker = ProgressTracker()
        self._loss, self._rate = Series(points), Series(points)
        self._metrics: dict[str, Series] = {}
        self._losses = 0  # the position on the axis, for a log with no steps
        self._earlier_laps = 0  # the steps of the epochs before this one, if the count starts over
        self._restarted = False

    def curves(self, final: bool = False) -> Curves:
        """Read to the end of the log, and return the curves so far."""
        started, size = time.process_time(), self._reader.size()
        start = self._reader.offset if self._reader.offset <= size else 0
        length = max(1, size - start)
        for offset, text in self._windows(start, size, final):
            allowed = _CPU_SECONDS * (0.25 + 0.75 * (offset - start) / length)
            if offset >= size - _MIN_WINDOW or time.process_time() - started < allowed:
                self._take(text, every_line=length <= _EVERY_LINE)
        metrics = {name: series.points() for name, series in self._metrics.items()}
        return {
            "loss": self._loss.points(),
            "tokens_per_s": self._rate.points(),
            "metrics": {name: points for name, points in metrics.items() if points},
        }

    def _windows(self, start: int, size: int, final: bool) -> Iterator[tuple[int, str]]:
        """Yield stretches of whole lines, each with the approximate offset of its end."""
        stride = max(_MIN_WINDOW, (size - start) // _WINDOWS)
        if stride <= _MAX_WINDOW:
            for piece in self._reader.read(final, size):
                yield from _slices(piece, self._reader.offset, stride)
            return
        last = size - CHUNK
        for place in range(start, last - stride, stride):
            pieces = LogReader(self._locate, place).read(end=place + _MAX_WINDOW // 2)
            yield place, _whole_lines(pieces, cut=place > start)
        self._reader = LogReader(self._locate, last)
        yield size, _whole_lines(self._reader.read(final, size), cut=True)

    def _take(self, text: str, every_line: bool) -> None:
        for index, part in enumerate(f"\n{text}".split(f"\n{RESTART_LINE}")):
            if index:
                self._tracker, self._restarted = self._tracker.after_restart(), True
                part = part.partition("\n")[2]
            for reading in self._scanner.readings(self._tracker, part, every_line=every_line):
                self._note(reading)

    def _note(self, line: Reading) -> None:
        tracker = self._tracker
        laps, strength, epoch = tracker.laps, tracker.loss_strength, tracker.epoch
        lap = tracker.progress["total_steps"] or tracker.step or 0
        reading = tracker.note(line, None)
        if 0 < strength < tracker.loss_strength and not self._restarted:
            # The losses so far were not from the lines that hold the step.
            self._loss, self._earlier_laps = Series(self._points), 0
        elif reading.step is not None and self._losses:
            passed = tracker.laps - laps
            as_printed = tracker.step == reading.step and tracker.starts_over
            if as_printed and epoch is not None and reading.epoch is not None:
                passed = max(0, reading.epoch - epoch)  # whole epochs may lie between two windows
            self._earlier_laps += passed * lap
        self._losses += bool(reading.loss_name)
        step = self._losses if tracker.step is None else tracker.step
        if line.evaluation and line.step is not None and line.total is None:
            step = max(step, line.step)  # a result may come before its step's own line
        # At step 0, an epoch's bar still shows the values of the previous epoch.
        if not (line.bar and line.step == 0):
            self._add(reading, self._earlier_laps + step)

    def _add(self, reading: Reading, step: int) -> None:
        if self._restarted:
            if not reading.loss_name and reading.step is None:
                return
            for series in (self._loss, self._rate, *self._metrics.values()):
                series.rewind(step)
            self._restarted = False
        if reading.loss_name and reading.loss is not None:
            self._loss.add(step, reading.loss)
        if reading.tokens_per_s is not None:
            self._rate.add(step, reading.tokens_per_s)
        for name, value in reading.metrics.items():
            if value is not None and name in self._tracker.metrics:
                if name not in self._metrics:
                    self._metrics[name] = Series(self._points)
                self._metrics[name].add(step, value)


def _slices(text: str, end: int, length: int) -> Iterator[tuple[int, str]]:
    """Cut text that ends at the offset `end` into whole lines of about this length."""
    start, lines = 0, text.replace("\r", "\n")
    while start < len(lines):
        stop = lines.find("\n", start + length) + 1 or len(lines)
        yield end - len(lines) + stop, lines[start:stop]
        start = stop


def _whole_lines(pieces: Iterable[str], cut: bool) -> str:
    """Join pieces of a log. `cut` says that the first line may be incomplete."""
    text = "".join(pieces).replace("\r", "\n")
    return text.partition("\n")[2] if cut else text
