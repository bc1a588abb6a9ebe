"""Confirm that a new run has started."""

from __future__ import annotations

import time

from ..common.messages import RunStatus
from ..health.judge import Judge
from ..health.reporting import POLL, Reporter, settled
from ..health.startup import start_state
from ..store.context import Context
from ..store.runs import Run

# A command that is still alive after this long has started.
_CONFIRM_SECONDS = 1.5


def confirm_start(context: Context, run: Run, wait: bool) -> tuple[RunStatus, bool]:
    """Watch the new run for a moment. Return its status, and whether it failed to start."""
    judge, reporter = Judge(run), Reporter(context)
    told: set[str] = set()
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while True:
        status = settled(context, judge)
        start = start_state(status, judge.evidence.progressed)
        confirmed = time.monotonic() > deadline and (start != "starting" or not wait)
        if confirmed or status["state"] != "running":
            return status, start == "failed"
        reporter.report(status)
        activity = status["startup"] and status["startup"]["activity"]
        if wait and activity and activity not in told:
            told.add(activity)
            context.notice(f"{run.tag} is {activity}")
        context.pause(POLL)
