"""The host's half of `wait`: report each change of state, until all the launches have ended."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress

from ..common import requests
from ..common.errors import CheckFailed
from ..common.messages import ENDED_STATES
from ..common.requests import WaitChange, WaitRequest
from ..health.judge import status_of
from ..store import unfinished
from ..store.context import Context, handles
from ..store.index import Index, number_of
from ..store.lookup import run_or_queued
from ..store.queue import QueuedLaunch, load_launch, waiting_launches
from ..store.runs import Run, live_runs
from ..store.tags import require_tags, shown_ids, sweep_tags
from ..store.workspace import Workspace
from ..system.systemd import shutting_down

_POLL = 0.1
# Among many launches, the polls slow down so that they take at most this share of a core.
_SHARE_OF_A_CORE = 0.02
_MAX_POLL = 2.0
_SECONDS_BETWEEN_VERDICTS = 2.0
# At boot, the host waits up to ten minutes for its GPUs before it resumes a run.
_RESUME_TIMEOUT = 11 * 60.0


@handles(requests.WAIT)
def wait(context: Context, request: WaitRequest) -> None:
    timeout = request["timeout"]
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    ids = request["runs"] or _named(context, request["patterns"])
    pending = {one: _Awaited(context.workspace, one) for one in ids}
    while True:
        began, last = time.process_time(), time.monotonic() >= deadline
        workers: dict[int, bool] = {}
        if news := [change for one in pending.values() if (change := one.look(workers, last))]:
            context.emit(requests.WAIT_CHANGED, news)
        for change in news:
            if change["final"]:
                del pending[change["key"]]
        if last or not pending:
            return
        pause = _POLL if news else (time.process_time() - began) / _SHARE_OF_A_CORE
        context.pause(max(0, min(max(_POLL, pause), _MAX_POLL, deadline - time.monotonic())))


def _named(context: Context, patterns: list[str]) -> list[str]:
    """Return what is live or queued of each tag, or else the launch that `status` shows for it."""
    workspace, group = context.workspace, context.place["group"]
    # The queue is read first, since a queued launch may become a run meanwhile.
    open_ = [*waiting_launches(workspace), *filter(Run.active, live_runs(workspace))]
    if patterns:
        tags = set(require_tags(workspace, patterns))
    else:
        meant = [one for one in open_ if one.belongs(None, group)] or [run_or_queued(context, None)]
        # A sweep counts whole, so that the result does not depend on when the wait began.
        sweeps = {trial["sweep"] for one in meant if (trial := one.spec.get("trial"))}
        tags = {one.tag for one in meant}.union(*(sweep_tags(workspace, one) for one in sweeps))
    open_ = [one for one in open_ if one.tag in tags]
    ended = shown_ids(workspace, tags - {one.tag for one in open_})
    return sorted({*ended, *(one.id for one in open_)}, key=number_of)


class _Awaited:
    """A launch, which is followed from the queue to its end, and into the run that resumes it."""

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._workspace, self._key, self._id = workspace, run_id, run_id
        self._launch: Run | QueuedLaunch | None = None
        self._told: object = None
        self._stamp: object = None
        self._next_verdict = 0.0
        self._give_up = math.inf

    def look(self, workers: dict[int, bool], always: bool) -> WaitChange | None:
        """Return its status if its state has changed. `workers` caches which ones are alive."""
        if not (always or self._may_have_changed(workers)):
            return None
        self._next_verdict = time.monotonic() + _SECONDS_BETWEEN_VERDICTS
        self._stamp = self._queue_stamp()
        one = self._launch = load_launch(self._workspace, self._id) or self._reloaded()
        # The supervisor saves the curves after the outcome, and until then the tag is live.
        supervised = isinstance(one, Run) and one.supervisor()
        status = status_of(one)
        final = status["state"] in ENDED_STATES and not supervised
        if final and status["state"] == "lost":
            # A resume may finish at any moment, so its traces are looked for after the ticket.
            final = not self._will_be_resumed() and status_of(one)["state"] == "lost"
            if isinstance(one, Run) and (successor := self._successor(one)):
                self._id, self._give_up = successor, math.inf
                return self.look(workers, always=True)
        else:
            self._give_up = math.inf
        told, self._told = self._told, (one.id, status["state"], status["restarts"], final)
        if always or told != self._told:
            return {"key": self._key, "status": {**status, "stacks": []}, "final": final}
        return None

    def _may_have_changed(self, workers: dict[int, bool]) -> bool:
        one = self._launch
        if not one or self._give_up < math.inf:  # it is new, or lost
            return time.monotonic() > self._next_verdict
        if isinstance(one, Run):
            return time.monotonic() > self._next_verdict or not one.supervisor()
        pid = one.record["waiter"]["pid"]
        if pid not in workers:
            workers[pid] = bool(one.waiting())
        return not workers[pid] or self._stamp != self._queue_stamp()

    def _queue_stamp(self) -> object:
        with suppress(OSError):
            info = os.stat(f"{self._workspace.queue}/{self._id}.json")
            return info.st_ino, info.st_mtime_ns, info.st_size
        return None

    def _reloaded(self) -> Run:
        """Look once more, since it may have left the queue between two reads."""
        if run := Run.load(self._workspace, self._id):
            return run
        raise CheckFailed(
            f"the record of run {number_of(self._id)} is gone, so its result is not known",
            "`dflashctl runs` lists the others; a higher `keep_runs` keeps more records",
        )

    def _will_be_resumed(self) -> bool:
        """Whether a shutdown has lost it, and the host is about to resume it by itself."""
        self._give_up = min(self._give_up, time.monotonic() + _RESUME_TIMEOUT)
        ticket = unfinished.load(self._workspace, self._id)
        if not ticket or ticket["refusal"] or time.monotonic() > self._give_up:
            return False
        if ticket["claimed"]:  # a resume has begun on it
            return True
        rebooted = ticket["boot"] == unfinished.last_boot(self._workspace)
        return ticket["request"]["on_reboot"] == "resume" and (rebooted or shutting_down())

    def _successor(self, lost: Run) -> str | None:
        index = Index.of(self._workspace)
        alike = index.where([*index.queue, *index.runs], lambda one: one.tag == lost.tag)
        later = (load_launch(self._workspace, one) for one in alike if number_of(one) > lost.number)
        return next((x.id for x in later if x and x.record.get("resumes") == lost.id), None)
