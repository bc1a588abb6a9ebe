"""Confirm that a new run has started."""

from __future__ import annotations

import math
import time

from ..common.messages import ENDED_STATES, LaunchResult, RunStatus
from ..health.judge import Judge, status_of
from ..health.reporting import POLL, Reporter, await_turn, settled
from ..health.startup import start_state
from ..logs.failures import may_be_caught
from ..logs.search import Search
from ..store.context import Context
from ..store.queue import QueuedLaunch
from ..store.runs import Run

TAIL_LINES = 15
# A command that is still alive after this long has started.
_CONFIRM_SECONDS = 1.5


def await_start(
    context: Context, one: Run | QueuedLaunch, wait: bool, timeout: float | None
) -> LaunchResult:
    """Return how a launch began. With `wait`, that is after its turn and its first step."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    if isinstance(one, QueuedLaunch) and wait:
        one = await_turn(context, one, timeout)
    if isinstance(one, QueuedLaunch):
        status = status_of(one)
        failed = status["state"] in ENDED_STATES - {"succeeded"}  # it may have started just now
        return {"status": status, "failed": failed, "timed_out": wait and not failed, "tail": []}
    status, start = confirm_start(context, one, deadline if wait else 0)
    failed = start == "failed"
    after_error = failed or any(map(may_be_caught, status["findings"]))
    tail = Search(one.log).history(TAIL_LINES, True) if after_error else []
    timed_out = wait and start == "starting" and time.monotonic() > deadline
    return {"status": status, "failed": failed, "timed_out": timed_out, "tail": tail}


def confirm_start(context: Context, run: Run, wait_until: float = 0) -> tuple[RunStatus, str]:
    """Watch the new run for a moment, or up to its first step. Return its status and start."""
    judge, reporter = Judge(run), Reporter(context)
    told: set[str] = set()
    soonest = time.monotonic() + _CONFIRM_SECONDS
    while True:
        status = settled(context, judge)
        start = start_state(status, judge.evidence.progressed)
        deadline = max(soonest, wait_until) if start == "starting" else soonest
        if time.monotonic() > deadline or status["state"] != "running":
            return status, start
        reporter.report(status)
        activity = status["startup"] and status["startup"]["activity"]
        if wait_until and activity and activity not in told:
            told.add(activity)
            context.notice(f"{run.tag} is {activity}")
        context.pause(POLL)
