"""The host's half of `stop`: pick the run, cancel its queued launches, and stop it."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from ..common import requests
from ..common.errors import HostError, NotFound, UsageError
from ..common.messages import StopResult
from ..common.requests import StopRequest
from ..common.text import some
from ..health.judge import status_of
from ..resume.lost import give_up_lost
from ..store.context import Context, handles
from ..store.index import Index, Summary
from ..store.lookup import by_group_launch, run_or_queued
from ..store.queue import QueuedLaunch, waiting_launches
from ..store.runs import Launch, Run, live_runs, runs_where
from ..supervisor.stopping import STOP_SIGNAL, stop_run
from ..system.tmux import Tmux


@handles(requests.STOP)
def stop(context: Context, request: StopRequest) -> StopResult:
    workspace, tag, session = context.workspace, request.get("tag"), request.get("session")
    only_queued = bool(request.get("queued"))
    _check_names(context, tag, session)
    if launch := request.get("launch"):
        by_group_launch(workspace, launch)

    def named(one: Summary) -> bool:
        if launch:
            return bool(one.member and one.member["launch"] == launch)
        return one.belongs(tag, context.place["group"]) and session in (None, one.session)

    def live() -> list[Run]:
        runs = [] if only_queued else live_runs(workspace)
        runs = [run for run in runs if named(run.summary())]
        return list(filter(Run.active, runs)) or runs[:1]  # or else an ended run's leftovers

    waiting = [entry for entry in waiting_launches(workspace) if named(entry.summary())]
    if not (tag or session or only_queued):
        _require_one([*live(), *waiting])
    if request.get("check_only"):
        return {"status": None, "stopped": False, "cancelled": [], "runs": []}
    with suppress(HostError, OSError):  # a stop itself needs no tmux
        Tmux(context.place, []).recover_sockets()
    if not launch and (tag or session or only_queued or not (waiting or live())):
        # Or else the boot unit, which may be waiting for the GPUs, would undo this stop.
        give_up_lost(
            context,
            lambda one: named(one.summary()) and (isinstance(one, QueuedLaunch) or not only_queued),
        )
    # Cancel the queue first, or its next launch would replace the run that is being stopped.
    _cancel(context, waiting)
    if runs := live():
        _require_one(runs)
        stop_run(context, runs[0], request["timeout"])
    unstarted = [entry for entry in waiting if isinstance(entry.refreshed(), QueuedLaunch)]
    shown = (
        runs[0] if runs else unstarted[0] if unstarted else next(runs_where(workspace, named), None)
    )
    return {
        "status": status_of(shown) if shown else None,
        "stopped": bool(runs or unstarted),
        "cancelled": [entry.tag for entry in unstarted],
        "runs": [status_of(run) for run in runs],
    }


def _check_names(context: Context, tag: str | None, session: str | None) -> None:
    """Refuse an unknown tag or session, so that a typo does not read as "already stopped"."""
    if tag:
        run_or_queued(context, tag)
    if session:
        sessions = {one.session for one in Index.of(context.workspace).summaries.values()}
        if sessions and session not in sessions:
            raise NotFound(
                f"no run has used the session {session}",
                f"these sessions have runs: {some(sorted(sessions))}",
            )


def _require_one(live: Sequence[Launch]) -> None:
    if len(live) > 1:
        queued = [one for one in live if isinstance(one, QueuedLaunch)]
        names = [
            f"{o.tag} ({'queued in ' if o in queued else ''}session {o.session})" for o in live
        ]
        hint = "pick one with --tag or --session"
        if queued:
            hint = "--tag stops one, --session a run and its queue, and --queued just the queue"
        raise UsageError(f"several runs are live: {some(names, 10)}", hint)


def _cancel(context: Context, waiting: list[QueuedLaunch]) -> None:
    """Cancel queued launches from last to first, so that none starts in a freed turn."""
    for entry in reversed(waiting):
        if worker := entry.waiting():
            context.notice(f"cancelling the queued launch of {entry.tag}")
            worker.signal(STOP_SIGNAL)
            worker.signal(signal.SIGCONT)
            while worker.alive():  # it exits at once, unless it has begun to launch
                time.sleep(0.02)
