"""The table of runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from dflashctl.agent.common.messages import ListedRun, RunStatus
from dflashctl.agent.common.metric_names import find_metric
from dflashctl.agent.common.text import count, duration
from dflashctl.agent.logs.failures import errors_in
from dflashctl.views.arguments import differing
from dflashctl.views.console import plain, table
from dflashctl.views.status import state_text

_MAX_VALUE_LENGTH = 40


@dataclass(eq=False)
class _Column:
    heading: str
    cells: Sequence[str | Text]
    figures: bool = False

    @property
    def width(self) -> int:
        return max(cell_len(str(cell)) for cell in (self.heading, *self.cells))


@dataclass
class RunTable:
    """The runs, with what tells them apart. A narrow terminal loses the least useful columns."""

    runs: list[ListedRun]
    metrics: Sequence[str] = ()
    sort: str | None = None
    desc: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self.runs:
            yield Text("no runs yet")
            return
        columns, folding = self._fitting(options.max_width)
        rows = table([""] * len(columns), figures=(), folding=())
        for column, drawn in zip(columns, rows.columns, strict=True):
            drawn.header, drawn.no_wrap = _cell(column.heading), column not in folding
            drawn.justify = "right" if column.figures else "left"
        for cells in zip(*(column.cells for column in columns), strict=True):
            rows.add_row(*map(_cell, cells))
        yield rows

    def _fitting(self, width: int) -> tuple[list[_Column], list[_Column]]:
        """Return the columns, and those of them that may take several lines."""
        runs = self.runs
        number = _Column("run", [str(run["run"]).partition("-")[0] for run in runs], True)
        tag = _Column("tag", [str(run["tag"]) for run in runs])
        owner = _Column("owner", [run["owner"] or "" for run in runs])
        release = _Column("release", [str(run["release"]) for run in runs])
        started = _Column("started", [_time(run["started"]) for run in runs])
        took = _Column("took", [_took(run["seconds"]) for run in runs], True)
        step = _Column("step", [_text(run["progress"]["step"]) for run in runs], True)
        verdict = _Column("verdict", list(map(_verdict, runs)))
        arguments = [_Column(name, [*map(_short, v)]) for name, v in differing(runs).items()]
        first = [number, tag, *([owner] if len({*owner.cells} - {""}) > 1 else [])]
        facts, last = [release, started, took, step], [*self._results(), verdict]

        def fits() -> bool:
            return sum(one.width + 2 for one in (*first, *arguments, *facts, *last)) - 2 <= width

        # Which code ran is a difference like any argument, if it differs.
        mixed = len({*release.cells}) > 1
        for spare in [started, took, step, release] if mixed else [release, started, took, step]:
            if not fits():
                facts.remove(spare)
        if not fits() and len(arguments) > 1:
            arguments = [_joined(arguments)]
        folding = [] if fits() else [tag, verdict, *arguments]
        return [*first, *arguments, *facts, *last], folding

    def _results(self) -> list[_Column]:
        names = dict.fromkeys(self.metrics or ([] if self.sort else ["loss"]))
        digits = 6 if self.metrics or self.sort else 4
        lasts = [_Column(n, [_last(run, n, digits) for run in self.runs], True) for n in names]
        if not (sort := self.sort):
            return lasts
        # A run with no best value shows NaN if that is all it has reported.
        values = [
            _last(r, sort, digits) if r["best"] is None else f"{r['best']:.6g}" for r in self.runs
        ]
        return [_Column(f"{'max' if self.desc else 'min'} {sort}", values, True), *lasts]


def _joined(arguments: list[_Column]) -> _Column:
    rows = zip(
        *([f"{x.heading}={v}" if v else "" for v in x.cells] for x in arguments), strict=True
    )
    return _Column("arguments", [" ".join(filter(None, row)) for row in rows])


def _last(run: RunStatus, metric: str, digits: int) -> str:
    """Return a metric's last value. `loss` is the training loss, whatever the job calls it."""
    progress: Mapping[str, Any] = run["progress"]
    main = {name: progress[name] for name in ("loss", "tokens_per_s") if progress[name] is not None}
    values = {**run["metrics"], **main}
    if not (name := find_metric(metric, values)):
        return ""
    return "NaN" if values[name] is None else f"{values[name]:.{digits}g}"


def _verdict(run: RunStatus) -> Text:
    errors = [found["id"] for found in errors_in(run["findings"])]
    cause = f": {errors[0]}" if errors and errors[0] != run["state"] else ""
    restarts = f", {count(run['restarts'], 'restart')}" if run["restarts"] else ""
    removed = ", removed" if run.get("removed") else ""
    return Text.assemble(state_text(run["state"]), cause + restarts, (removed, "dim"))


def _cell(value: str | Text) -> Text:
    return plain(" ".join(value.split())) if isinstance(value, str) else value


def _short(value: str) -> str:
    """Cut out the middle, since paths differ at their ends."""
    half = _MAX_VALUE_LENGTH // 2
    return value if len(value) <= _MAX_VALUE_LENGTH else f"{value[: half - 3]}...{value[-half:]}"


def _time(moment: float | None) -> str:
    return time.strftime("%m-%d %H:%M", time.localtime(moment)) if moment else ""


def _took(seconds: float | None) -> str:
    return "" if seconds is None else duration(seconds)


def _text(value: object) -> str:
    return "" if value is None else str(value)
