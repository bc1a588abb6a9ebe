"""The host's half of `runs` and `plot`, which compare runs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

from ..common import requests
from ..common.messages import Curves, ListedRun, TagCurves
from ..common.metric_names import find_metric, unknown_metric
from ..common.requests import CurvesQuery, RunsQuery
from ..health.judge import status_of
from ..health.ranking import ranked
from ..store.context import Context, handles
from ..store.curves import RunCurves
from ..store.index import Summary
from ..store.lookup import require_run, unstarted
from ..store.queue import QueuedLaunch
from ..store.runs import Run, history, runs_where
from ..store.tags import require_tags

_MAIN_METRICS = ("loss", "tokens_per_s")
# So many runs beyond the listed ones are searched for a metric before its name counts as wrong.
_RUNS_FOR_NAMES = 50
_MAX_EARLIER_RUNS = 20
# One metric's curves share this many points, but each keeps at least the second number.
_POINTS_IN_ALL, _MIN_POINTS = 60_000, 200


@handles(requests.RUNS)
def runs(context: Context, query: RunsQuery) -> list[ListedRun]:
    workspace, limit, sort = context.workspace, query["limit"], query["sort"]
    tags = set(require_tags(workspace, query["patterns"])) if query["patterns"] else None
    announced: set[str] = set()

    def wanted(launch: Summary) -> bool:
        return tags is None or launch.tag in tags

    def on_delay(run: Run) -> None:
        context.pause(0)
        if run.id not in announced:
            announced.add(run.id)
            context.notice(f"reading the long log of {run.tag} for its best {sort}")

    queued: Iterator[Run | QueuedLaunch] = islice(unstarted(workspace, wanted), limit)
    started = islice(runs_where(workspace, wanted), None if sort else limit)
    # The queue is read first, since a queued launch may become a run meanwhile.
    found = {one.id: one for one in chain(queued, started)}
    if sort:  # of equal runs the earlier is first, and those that never started are last
        launches = sorted(found.values(), key=lambda x: (not isinstance(x, Run), x.number))
        chosen = ranked(launches, sort, query["desc"], on_delay)
    else:
        chosen = [(one, None) for one in sorted(found.values(), key=lambda x: -x.number)]
    rows = [_listed(one, best) for one, best in chosen[:limit]]
    _require_metrics(query["metrics"], rows, runs_where(workspace, wanted))
    return rows


def _listed(one: Run | QueuedLaunch, best: float | None) -> ListedRun:
    return {**status_of(one), "stacks": [], "trial": one.spec.get("trial"), "best": best}


def _require_metrics(metrics: list[str], rows: list[ListedRun], others: Iterator[Run]) -> None:
    names: set[str] = set()
    for status in chain(rows, map(status_of, islice(others, _RUNS_FOR_NAMES))):
        names.update(status["metrics"])
        names.update(name for name in _MAIN_METRICS if dict(status["progress"])[name] is not None)
        if not (metrics := [one for one in metrics if not find_metric(one, names)]):
            return
    if names:
        raise unknown_metric("--metric", metrics[0], names)


@handles(requests.CURVES)
def curves(context: Context, query: CurvesQuery) -> list[TagCurves]:
    patterns, metric = query["patterns"], query["metric"]
    tags = (
        require_tags(context.workspace, patterns) if patterns else [require_run(context, None).tag]
    )
    if metric is None:
        return [_of_a_tag(context, tag) for tag in tags]
    points = max(_MIN_POINTS, _POINTS_IN_ALL // len(tags))
    return [_only(_of_a_tag(context, tag), metric, points) for tag in tags]


def _only(curves: TagCurves, metric: str, limit: int) -> TagCurves:
    """Empty all curves but the metric's, and average that one down to `limit` points."""
    main = {"loss": curves["loss"], "tokens_per_s": curves["tokens_per_s"]}
    among = main if find_metric(metric, main) else curves["metrics"]
    name = find_metric(metric, among) or ""
    kept = list(among.get(name, ()))
    for points in (*main.values(), *curves["metrics"].values()):
        points.clear()
    if len(kept) > limit:
        width = len(kept) // limit + 1
        groups = (kept[start : start + width] for start in range(1, len(kept), width))
        kept[1:] = [(one[-1][0], sum(p[1] / len(one) for p in one)) for one in groups]
    if kept:
        among[name] += kept
    return curves


def _of_a_tag(context: Context, tag: str) -> TagCurves:
    """Join the curves of a tag's latest run that trained and of the runs that it resumed."""
    joined: TagCurves = {
        "tag": tag,
        "loss": [],
        "tokens_per_s": [],
        "metrics": {},
        "diverged": False,
    }
    for run in islice(history(context.workspace, tag), _MAX_EARLIER_RUNS):
        context.pause(0)
        own = RunCurves(run).read(final=bool(run.outcome()))
        start, own_start = _first_step(joined), _first_step(own)
        if own_start is None:
            continue
        if start is None:
            joined["diverged"] = any(f["id"] == "diverged" for f in status_of(run)["findings"])
        elif own_start >= start:
            break
        pairs = [(joined["loss"], own["loss"]), (joined["tokens_per_s"], own["tokens_per_s"])]
        pairs += [(joined["metrics"].setdefault(n, []), p) for n, p in own["metrics"].items()]
        for later, earlier in pairs:
            later[:0] = [point for point in earlier if start is None or point[0] < start]
        loss = joined["loss"]
        if len(loss) > 1 and loss[0][0] <= loss[1][0] - loss[0][0]:
            break  # this run started from the first step
    return joined


def _first_step(curves: Curves) -> int | None:
    main = [points for points in (curves["loss"], curves["tokens_per_s"]) if points]
    return min(
        (points[0][0] for points in main or curves["metrics"].values() if points), default=None
    )
