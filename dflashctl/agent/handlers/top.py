"""The host's half of `top` and `plot`."""

from __future__ import annotations

import threading
from itertools import islice

from ..common import requests
from ..common.errors import HostError
from ..common.messages import GpuReport, MainCurves, Overview, Point, RunOverview
from ..common.text import redact
from ..health.gpus import gpu_report
from ..health.judge import Judge
from ..launch.elsewhere import other_runs
from ..logs.search import Search
from ..store.context import Context, handles
from ..store.curves import RunCurves
from ..store.runs import Run, history, live_runs

_SECONDS_BETWEEN_OVERVIEWS = 1.0
_POINTS = 240
_TAIL_LINES = 30
_MAX_LINE_LENGTH = 500


@handles(requests.OVERVIEW)
def overview(context: Context, follow: bool) -> Overview:
    """Return the runs and GPUs. With `follow`, send them every second instead."""
    gpus = _GpuPoller(context)
    panels: dict[str, _Panel] = {}
    while True:
        gpus.ask()
        workspace = context.workspace
        active = list(filter(Run.active, live_runs(workspace)))
        shown = active or list(islice(history(workspace), 1))
        panels = {run.id: panels.get(run.id) or _Panel(run) for run in shown}
        runs = [panel.look() for panel in panels.values()]
        report = gpus.latest(_SECONDS_BETWEEN_OVERVIEWS if follow else None)
        current: Overview = {"runs": runs, **report, "others": other_runs(context, report["gpus"])}
        if not follow:
            return current
        context.emit(requests.OVERVIEW_CHANGED, current)
        context.pause(_SECONDS_BETWEEN_OVERVIEWS)


def _thinned(points: list[Point]) -> list[Point]:
    """Return at most `_POINTS` of them, evenly spaced and with the last."""
    return points[::-1][:: len(points) // (_POINTS + 1) + 1][::-1]


class _Panel:
    def __init__(self, run: Run) -> None:
        self._run, self._judge, self._curves = run, Judge(run), RunCurves(run, _POINTS)
        self._tail: list[str] = []
        self._tail_of: object = None

    def look(self) -> RunOverview:
        status, reader = self._judge.status(), self._judge.analyzer.reader
        if (end := (reader.offset, reader.mark, reader.unfinished())) != self._tail_of:
            lines = Search(self._run.log).history(_TAIL_LINES, final=True)
            self._tail, self._tail_of = lines[-_TAIL_LINES:], end
        tail = [redact(line)[:_MAX_LINE_LENGTH] for line in self._tail]
        read = self._curves.read()
        curves = MainCurves(
            loss=_thinned(read["loss"]), tokens_per_s=_thinned(read["tokens_per_s"])
        )
        return {**status, "stacks": [], "curves": curves, "tail": tail}


class _GpuPoller:
    """Read the GPUs on a thread, since nvidia-smi may take seconds or hang."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._thread: threading.Thread | None = None
        self._report: GpuReport | None = None

    def ask(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._read, daemon=True)
            self._thread.start()

    def latest(self, timeout: float | None) -> GpuReport:
        if self._thread and not self._report:
            self._thread.join(timeout)
        return self._report or {"gpus": [], "warnings": ["nvidia-smi has not answered yet"]}

    def _read(self) -> None:
        try:
            self._report = gpu_report(self._context.place)
        except HostError as error:
            self._report = {"gpus": [], "warnings": [f"{error.message}; {error.hint}"]}
