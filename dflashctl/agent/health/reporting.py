"""Report a run's status to the CLI while a command waits for that run."""

from __future__ import annotations

import math
import time

from ..common.messages import RunStatus, verdict_of
from ..common.requests import STATUS_CHANGED
from ..store.context import Context
from ..store.queue import QueuedLaunch
from ..store.runs import Run
from .judge import Judge
from .verdict import judge_queued

POLL = 0.1
_SECONDS_BETWEEN_STATUSES = 0.5
# A chained exception follows its cause at once, so a short silence ends a traceback.
_SILENCE = 0.25
_TRACEBACK_TIMEOUT = 1.5


class Reporter:
    """Send a status whenever the verdict changes, and progress at most twice a second."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._verdict: object = None
        self._progress: object = None
        self._sent = 0.0

    def report(self, status: RunStatus) -> None:
        verdict = verdict_of(status)
        due = time.monotonic() - self._sent > _SECONDS_BETWEEN_STATUSES
        progress = status["progress"], status["startup"] and status["startup"]["activity"]
        if verdict != self._verdict or (due and progress != self._progress):
            self._verdict, self._progress = verdict, progress
            self._sent = time.monotonic()
            self._context.emit(STATUS_CHANGED, status)


def settled(context: Context, judge: Judge) -> RunStatus:
    """Return the status, after waiting briefly for a traceback that is still being written."""
    deadline = time.monotonic() + _TRACEBACK_TIMEOUT
    status, offset = judge.status(), -1
    while status["state"] == "degraded" and time.monotonic() < deadline:
        now = judge.analyzer.reader.offset
        if judge.analyzer.tracebacks.idle or (
            now == offset and not judge.analyzer.tracebacks.unfinished
        ):
            break
        offset = now
        context.pause(_SILENCE)
        status = judge.status()
    return status


def await_turn(context: Context, entry: QueuedLaunch, timeout: float | None) -> Run | QueuedLaunch:
    """Wait until a queued launch starts, ends without starting, or `timeout` passes."""
    reporter = Reporter(context)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        waiting, now = entry.waiting(), entry.refreshed()
        if isinstance(now, Run) or not waiting or time.monotonic() > deadline:
            return now
        if (status := judge_queued(now))["state"] == "queued":
            reporter.report(status)
        context.pause(POLL)
