"""The host's half of `watch`: filter the log here, and push lines and verdicts as they come."""

from __future__ import annotations

import math
import time

from ..common import requests
from ..common.errors import UsageError
from ..common.messages import BAD_STATES, ENDED_STATES, RunStatus, WatchResult
from ..common.requests import Cursor, LogLines, WatchRequest
from ..health.judge import Judge, status_of
from ..health.reporting import POLL, Reporter, await_turn, settled
from ..logs.search import Search
from ..store.context import Context, handles
from ..store.lookup import require_run, run_or_queued
from ..store.queue import QueuedLaunch
from ..store.runs import Run, history
from ..store.tag_files import is_removed
from ..system.paths import host_path

# A user who waited for a queued run to start wants its log from the first line.
_LINES_AFTER_QUEUE = 1000


@handles(requests.WATCH)
def watch(context: Context, request: WatchRequest) -> WatchResult:
    if request["resume"] or request["log"]:
        return _Watch(context, request, None).run()
    began = time.monotonic()
    one = run_or_queued(context, request["tag"])
    if isinstance(one, QueuedLaunch) and not request["once"]:
        one = await_turn(context, one, request["timeout"])
        request["lines"] = max(request["lines"], _LINES_AFTER_QUEUE)
        if request["timeout"] is not None:
            request["timeout"] -= time.monotonic() - began
    if isinstance(one, Run):
        if is_removed(one):
            context.notice(f"the log of {one.tag} was removed by `dflashctl rm`")
        return _Watch(context, request, one).run()
    status = status_of(one)
    if request["once"]:
        return {"status": status, "reason": "once", "matched": None}
    Reporter(context).report(status)
    return {"status": status, "reason": "timeout" if one.waiting() else "verdict", "matched": None}


class _TimedOut(Exception):
    pass


class _Watch:
    def __init__(self, context: Context, request: WatchRequest, run: Run | None) -> None:
        self._context = context
        self._request = request
        self._reporter = Reporter(context)
        timeout = request["timeout"]
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._judge = Judge(run) if run else self._first_judge()

    def run(self) -> WatchResult:
        try:
            return self._follow()
        except _TimedOut:
            return {"status": self._judge.status(), "reason": "timeout", "matched": None}

    def _check_time(self) -> None:
        self._context.pause(0)
        if time.monotonic() > self._deadline:
            raise _TimedOut

    def _follow(self) -> WatchResult:
        request = self._request
        search, status = self._resume(request["resume"]) if request["resume"] else self._begin()
        while True:
            healthy = status["state"] not in BAD_STATES
            if search.matched is not None and healthy:
                return {"status": status, "reason": "matched", "matched": search.matched}
            if request["once"]:
                return {"status": status, "reason": "once", "matched": None}
            self._reporter.report(status)
            ended = status["state"] in ENDED_STATES
            if (ended or not healthy) and not request["forever"]:
                return {"status": status, "reason": "verdict", "matched": None}
            self._check_time()
            if ended and not request["log"] and (run := self._next_run()):
                self._judge = Judge(run)
                search = self._search(request["until"])
                self._reporter.report(self._judge.status())
            self._context.pause(POLL)
            for lines in search.follow():
                self._send(lines, search)
            status = self._judge_shown(search)

    def _first_judge(self) -> Judge:
        tag, log = self._request["tag"], self._request["log"]
        workspace = self._context.workspace
        cursor = self._request["resume"]
        run = Run.load(workspace, cursor["run"]) if cursor and cursor["run"] else None
        if log is None:
            return Judge(run or require_run(self._context, tag))
        folder = workspace.tag_folder(tag) if tag else workspace.root
        path = host_path(log, self._context.place, folder)
        if not path.is_file() and not cursor:
            raise UsageError(f"there is no file {path} on the host", "check the path after --log")
        run = run or (require_run(self._context, tag) if tag else None)
        judge = Judge(run, path, self._request["progress_pattern"])
        # No supervisor reads this file, so all of it is read here, as far as `--timeout` allows.
        judge.cpu_seconds = (self._deadline - time.monotonic()) / 2
        return judge

    def _search(self, until: str | None) -> Search:
        return Search(self._judge.log, self._request["grep"], until, self._check_time)

    def _resume(self, cursor: Cursor) -> tuple[Search, RunStatus]:
        search = self._search(self._request["until"])
        search.resume(cursor["bookmark"])
        for lines in search.follow():
            self._send(lines, search)
        return search, self._judge_shown(search)

    def _begin(self) -> tuple[Search, RunStatus]:
        request = self._request
        status = settled(self._context, self._judge)
        # Once the run has gone wrong, show the end of the log and ignore `until`.
        until = None if status["state"] in BAD_STATES else request["until"]
        search = self._search(until)
        final = request["once"] or status["state"] in ENDED_STATES
        self._send(search.history(request["lines"], final), search)
        return search, status if search.matched is None else self._judge_shown(search)

    def _judge_shown(self, search: Search) -> RunStatus:
        """Return a status that covers all lines shown. If it is final, show the rest too."""
        forever = self._request["forever"]
        status = self._judge.status() if forever else settled(self._context, self._judge)
        if status["state"] in BAD_STATES:
            search.give_up_until()
        if search.matched is None and status["state"] in BAD_STATES | ENDED_STATES:
            for lines in search.follow(final=status["state"] in ENDED_STATES):
                self._send(lines, search)
        return status

    def _next_run(self) -> Run | None:
        after, following = self._judge.run, None
        context = self._context
        for run in history(context.workspace, self._request["tag"], context.place["group"]):
            if not after or run.id == after.id:
                break
            following = run
        return following

    def _send(self, lines: list[str], search: Search) -> None:
        """Send lines with their cursor in one frame, so that the CLI gets both or neither."""
        run = self._judge.run
        cursor: Cursor = {"run": run.id if run else None, "bookmark": search.bookmark()}
        self._context.emit(requests.LOG_LINES, LogLines(lines=lines, cursor=cursor))
