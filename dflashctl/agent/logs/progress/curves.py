"""Loss and throughput against the step, from a log of any size, in a bounded number of points."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from ...common.messages import Curves
from ...common.series import Series
from ..patterns import compile_pattern, time_limit
from ..reader import RESTART_LINE, LogReader, split_lines
from .parser import custom_parser, parse_progress
from .tracker import ProgressTracker

# A longer stretch of log is sampled, at this many evenly spaced places.
_READ_WHOLE = 4 << 20
_SAMPLES = 1000
_SAMPLE_BYTES = 2048
_HINTS = ("oss", "tok", "tps", RESTART_LINE)


class CurveReader:
    def __init__(self, locate: Callable[[], Path], pattern: str | None, points: int) -> None:
        self._locate = locate
        self._reader = LogReader(locate)
        self._custom = custom_parser(compile_pattern(pattern)) if pattern else None
        self._tracker = ProgressTracker()
        self._loss, self._rate = Series(points), Series(points)
        self._readings = 0
        self._first_epoch: int | None = None
        self._earlier_laps = 0  # the steps of the epochs before this one
        self._restarted = False

    def curves(self, final: bool = False) -> Curves:
        """Read to the end of the log, and return the curves so far."""
        start, size = self._reader.offset, self._reader.size()
        if size - start > _READ_WHOLE:
            stride = (size - start) // _SAMPLES
            for place in range(start, start + stride * _SAMPLES, stride):
                self._sample(place, place + stride, cut=place > start)
            self._reader = LogReader(self._locate, max(place, size - 8 * _SAMPLE_BYTES))
            self._take(self._reader.read(final), cut=True)
        else:
            self._take(self._reader.read(final), cut=False)
        return {"loss": self._loss.points(), "tokens_per_s": self._rate.points(), "metrics": {}}

    def _sample(self, start: int, end: int, cut: bool) -> None:
        """Take the first readings between two offsets, reading further until there is one."""
        reader, before, length = LogReader(self._locate, start), self._readings, _SAMPLE_BYTES
        while self._readings == before and start + length // 4 < end:
            self._take(reader.read(end=min(end, start + length)), cut and reader.offset == start)
            length *= 4

    def _take(self, pieces: Iterable[str], cut: bool) -> None:
        """Parse pieces of the log. `cut` says that the first line may be incomplete."""
        for text in pieces:
            lines = split_lines(text)
            if cut:
                cut = not next(lines, None)
            if self._custom or any(hint in text for hint in _HINTS):
                with time_limit():
                    for line, _ in lines:
                        self._note(line)

    def _note(self, line: str) -> None:
        if line.startswith(RESTART_LINE):
            self._tracker, self._restarted = self._tracker.after_restart(), True
        reading, tracker = (self._custom or parse_progress)(line), self._tracker
        if not reading:
            return
        laps, last = tracker.laps, tracker.progress["total_steps"] or tracker.step or 0
        tracker.note(reading, None)
        if "epoch" in reading and not tracker.counts_in_lines:
            if self._first_epoch is None:
                self._first_epoch = reading["epoch"]
            done = reading["epoch"] - self._first_epoch
            self._earlier_laps = done * reading.get("total_steps", last)
        elif tracker.laps > laps and self._readings:
            self._earlier_laps += last
        loss, rate = reading.get("loss"), reading.get("tokens_per_s")
        # At step 0, an epoch's bar still shows the loss of the previous epoch.
        if (loss is None and rate is None) or (reading.get("bar") and not reading["step"]):
            return
        self._readings += 1
        step = self._readings if tracker.step is None else self._earlier_laps + tracker.step
        for series, value in ((self._loss, loss), (self._rate, rate)):
            if self._restarted:
                series.rewind(step)
            if value is not None:
                series.add(step, value)
        self._restarted = False
