"""A run's curves. Those from the hook exist only in metrics.json, and the log's join them there."""

from __future__ import annotations

from contextlib import suppress
from typing import TypedDict

from ..common.files import read_record
from ..common.messages import Curves, Point
from ..common.series import Series
from ..logs.progress.curves import CurveReader
from ..logs.progress.extremes import Extremes, widen
from . import formats
from .runs import Run

POINTS = 2000
_HOOK_POINTS = 1000


class CurvesRecord(TypedDict):
    hook: dict[str, list[Point]]
    loss_name: str | None
    hook_leads: bool  # the run's step is the hook's, so its curves replace the log's
    log: Curves | None  # set when the run has ended, so that its curves outlive its log


class HookCurves:
    def __init__(self) -> None:
        self.changed = False
        self.extremes: Extremes = {}  # which the averaging of a long curve would lose
        self._series: dict[str, Series] = {}
        self._last_steps: dict[str, int] = {}
        self._earlier_steps: dict[str, int] = {}  # of earlier phases that counted from 0 too
        self._to_rewind: set[str] = set()

    def expect_a_rewind(self) -> None:
        """After a restart, the steps that the job does again replace their earlier values."""
        self._to_rewind = set(self._series)

    def add(self, name: str, step: int | None, value: float) -> None:
        series = self._series.setdefault(name, Series(_HOOK_POINTS))
        last, earlier = self._last_steps.get(name, 0), self._earlier_steps.get(name, 0)
        step = last + 1 if step is None else step
        if name in self._to_rewind:
            self._to_rewind.remove(name)
            series.rewind(earlier + step)
        elif step < last:
            earlier = self._earlier_steps[name] = earlier + last
        series.add(earlier + step, value)
        widen(self.extremes, name, value)
        self._last_steps[name], self.changed = step, True

    def points(self) -> dict[str, list[Point]]:
        return {name: series.points() for name, series in self._series.items()}


class RunCurves:
    """Read a run's curves. A later call of `read` goes on where the last one ended in the log."""

    def __init__(self, run: Run, points: int = POINTS) -> None:
        self._run = run
        self._reader = CurveReader(run.log, run.record.get("progress_pattern"), points)
        self._stored: CurvesRecord | None = None
        self._stored_at = 0

    def read(self, final: bool = False) -> Curves:
        with suppress(OSError):  # `top` asks each second, and the record may be megabytes
            if (changed := self._run.curves_path.stat().st_mtime_ns) != self._stored_at:
                self._stored = read_record(self._run.curves_path, shape=formats.CURVES)
                self._stored_at = changed
        stored = self._stored
        printed = (stored and stored["log"]) or self._reader.curves(final)
        if not stored:
            return printed
        loss = stored["hook"].get(stored["loss_name"] or "", [])
        if stored["hook_leads"]:
            loss, metrics = loss or printed["loss"], {**printed["metrics"], **stored["hook"]}
        else:
            loss, metrics = printed["loss"] or loss, {**stored["hook"], **printed["metrics"]}
        rate = printed["tokens_per_s"] or metrics.get("tokens_per_s", [])
        return {"loss": loss, "tokens_per_s": rate, "metrics": metrics}
