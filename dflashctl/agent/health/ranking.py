"""Rank runs by the lowest or highest value that a metric ever had.

The supervisor keeps those values in extremes.json. A command reads whatever is left of the log,
and stores the result once the run has no supervisor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypedDict, TypeVar

from ..common.files import DamagedRecord, parse_record, read_record, write_record
from ..common.metric_names import find_metric, unknown_metric
from ..common.shapes import NUMBER
from ..logs.progress.extremes import Extremes, ExtremesReader
from ..store import formats
from ..store.runs import Launch, Run
from ..store.tag_files import is_removed

L = TypeVar("L", bound=Launch)

_EXTREMES: object = {str: ([], [NUMBER, NUMBER])}
_LOG = {"offset": int, "restarted": bool, "extremes": _EXTREMES, "loss_name": str}
_SHAPE = {"hook": _EXTREMES, "loss_name": (str, None), "log": _LOG, "complete": bool}
_SECONDS_BETWEEN_CALLS = 1.0


class ExtremesRecord(TypedDict):
    hook: Extremes
    loss_name: str | None  # the hook's training loss
    log: dict[str, Any]  # the snapshot of an `ExtremesReader`
    complete: bool  # the run has ended, and all of its log was read


def save_extremes(run: Run, record: ExtremesRecord) -> None:
    with suppress(OSError):  # the disk may be full
        write_record(run.folder / "extremes.json", record, durable=False)


def extremes_of(
    run: Run, metric: str = "", on_delay: Callable[[Run], None] = lambda _: None
) -> Extremes:
    """Return a run's extremes, with the training loss as `loss` if no metric has that name.

    The log is left unread if the hook reports `metric`. A long one calls `on_delay` each second.
    """
    ended = not run.supervisor() and (run.outcome() or is_removed(run))
    record = _stored(run) or _from_curves(run)
    if not record["complete"] and metric not in record["hook"]:
        reader = ExtremesReader(run.log, run.record.get("progress_pattern"), record["log"])
        while not reader.catch_up(bool(ended), _SECONDS_BETWEEN_CALLS):
            on_delay(run)
        record["log"], record["complete"] = reader.snapshot(), bool(ended)
        if ended:
            save_extremes(run, record)
    found: Extremes = {**record["log"]["extremes"], **record["hook"]}
    if (loss := record["loss_name"] or record["log"]["loss_name"]) in found:
        found.setdefault("loss", found[loss])
    return found


def ranked(
    launches: Sequence[L],
    metric: str,
    highest: bool,
    on_delay: Callable[[Run], None] = lambda _: None,
    flag: str = "--sort",
) -> list[tuple[L, float | None]]:
    """Return each launch with its best value, the best first and those with none last."""
    values: list[tuple[L, float | None]] = []
    names: set[str] = set()
    for one in launches:
        found = extremes_of(one, metric, on_delay) if isinstance(one, Run) else {}
        bounds = found.get(find_metric(metric, found) or "")
        values.append((one, bounds[highest] if bounds else None))
        names.update(found)
    if names and not find_metric(metric, names):
        raise unknown_metric(flag, metric, names)
    sign = -1 if highest else 1
    return sorted(values, key=lambda pair: (pair[1] is None, sign * (pair[1] or 0)))


def _stored(run: Run) -> ExtremesRecord | None:
    with suppress(DamagedRecord):  # it can be made again
        record: ExtremesRecord | None = parse_record(run.folder / "extremes.json", 1, _SHAPE)
        return record
    return None


def _from_curves(run: Run) -> ExtremesRecord:
    """Start a record for a run of an earlier version. What its log lacks comes from its curves."""
    log = ExtremesReader(run.log, None).snapshot()
    if not (curves := read_record(run.curves_path, shape=formats.CURVES)):
        return {"hook": {}, "loss_name": None, "log": log, "complete": False}
    if (printed := curves["log"]) and not run.log().exists():
        main = {name: printed[name] for name in ("loss", "tokens_per_s")}
        log["extremes"] = _bounds({**main, **printed["metrics"]})
    hook = _bounds(curves["hook"])
    return {"hook": hook, "loss_name": curves["loss_name"], "log": log, "complete": False}


def _bounds(curves: dict[str, list[list[float]]]) -> Extremes:
    values = {name: [value for _, value in points] for name, points in curves.items() if points}
    return {name: [min(some), max(some)] for name, some in values.items()}
