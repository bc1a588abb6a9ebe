"""Decide when a job only waits for a member of its group that will not come back."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..common.messages import Finding, State
from ..common.requests import LaunchRequest
from ..health.stalls import Allowance, StallWatch
from ..logs.failures import finding
from ..store.runs import Run
from .group_link import GroupLink
from .handoff import Job
from .monitor import Monitor

# How long a job may go without a step once a member has left. It may be saving its work, which
# takes longest after its last step, or it may only look busy, since NCCL spins as it waits.
_IDLE, _BUSY, _BUSY_AT_THE_END = 10.0, 60.0, 10 * 60.0
# Another member starts at most this much later than the time it takes to stop its old run.
_LATE_START = 60.0
_HOW = {
    "failed": "has failed, and will not restart",
    "stopped": "was stopped",
    "lost": "has shut down",
    "unsupervised": "has lost its supervisor, or has gone down",
    "unreachable": "has rebooted, or no longer answers",
}


class GroupWatch:
    """What a supervisor knows of the other members. For a run on one host, it does nothing."""

    def __init__(self, run: Run, job: Job, monitor: Monitor) -> None:
        self._run, self._monitor, policy = run, monitor, job["policy"]
        self._patience = job["stop_timeout"] + _LATE_START
        self._link = None
        if run.member and "link" in policy:
            self._link = GroupLink(run.member, policy["host"], policy["link"])
        self._stalls: StallWatch | None = None
        self._left_at = math.inf

    def member_gone(self) -> Finding | None:
        """Return a finding if another member has left, after which no restart can succeed."""
        if self._link:
            self._link.keep()
            if gone := self._link.departure:
                return finding("member-gone", f"the member {gone.host} {_HOW[gone.how]}")
        return None

    def waits_in_vain(self) -> Finding | None:
        """Return that finding once the live job has also stopped working. Call this often."""
        if not (found := self.member_gone()):
            return None
        assert self._link
        assert self._link.departure
        evidence, now = self._monitor.evidence, self._run.now()
        self._left_at = min(self._left_at, now)
        if (evidence.last_progress or 0) > self._left_at + _BUSY:
            return None  # only the link broke, or the job can do without that member
        busy = _BUSY_AT_THE_END if evidence.finished else _BUSY
        if self._link.departure.how == "unsupervised":
            # That member's job may be well. If it is not, a job that has joined it fails by itself.
            if evidence.last_progress is not None:
                return None
            busy = math.inf
        self._stalls = self._stalls or StallWatch(self._monitor.job, now)
        stall = self._stalls.check(evidence, Allowance(evidence.moved or 0, _IDLE, busy), now)
        return found if stall else None

    def leave(self, state: State | None, cancelled: Callable[[], bool]) -> None:
        """Tell the other members how the run has ended."""
        if self._link and state:
            self._link.leave(state, self._patience, cancelled)


def leave_unstarted(request: LaunchRequest, cancelled: Callable[[], bool]) -> None:
    """Tell the other members that this one's queued launch has failed its checks."""
    if (member := request["member"]) and "link" in (policy := request["policy"]):
        link = GroupLink(member, policy["host"], policy["link"])
        link.leave("failed", request["stop_timeout"] + _LATE_START, cancelled)
