"""`launch --after`: a process in tmux that holds a launch in memory until its session is free."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..common.errors import CheckFailed, DflashctlError, explained
from ..common.messages import Place
from ..common.protocol import Channel
from ..common.requests import LaunchRequest
from ..common.secrets import learn
from ..common.text import redact
from ..health.verdict import judge_queued
from ..store import unfinished
from ..store.context import Context
from ..store.queue import Ending, QueuedLaunch, QueueRecord, Turn, waiting_launches
from ..store.runs import Launch, Run, number_of, run_spec
from ..store.workspace import Workspace
from ..supervisor import handoff
from ..supervisor.group_watch import leave_unstarted
from ..supervisor.signals import ON_PURPOSE, Signals
from ..system.systemd import shutting_down
from ..system.tmux import Tmux
from .start import exclusive, in_tmux, issue_ticket, plan_launch, replace_run, store_agent
from .takeover import Obstacle, Takeover
from .unattended import notify_unstarted

_POLL = 0.2
_RECHECK_SECONDS = 2.0


def obstacle(workspace: Workspace, takeover: Takeover, turn: Turn | None = None) -> Obstacle | None:
    for entry in reversed(_competing(workspace, takeover.request)):
        if (not turn or entry.turn < turn) and (worker := entry.waiting()):
            return Obstacle(f"the queued launch of {entry.tag}", worker)
    return next(iter(takeover.occupants()), None)


def require_its_group_ahead(workspace: Workspace, takeover: Takeover, group: str) -> None:
    """Refuse to queue behind other work, since the members' turns would not come together."""
    queue = _competing(workspace, takeover.request)
    ahead: list[Launch] = [*filter(Run.active, takeover.leaving), *queue]
    if takeover.has_foreign_panes() or not all(one.belongs(None, group) for one in ahead):
        raise CheckFailed(
            f"the session {takeover.request['session']} has work that is not {group}'s",
            "a group queues only behind its own runs: wait for that work, or use --session",
        )


def _competing(workspace: Workspace, request: LaunchRequest) -> list[QueuedLaunch]:
    waiting = waiting_launches(workspace)
    return [e for e in waiting if e.session == request["session"] or e.tag == request["tag"]]


def enqueue(
    context: Context,
    tmux: Tmux,
    request: LaunchRequest,
    waits_for: str,
    run_id: str,
    claimed: bool = False,
) -> QueuedLaunch:
    workspace = context.workspace
    archive, earlier = store_agent(workspace), QueuedLaunch.load(workspace, run_id)
    session = f"{request['session']}-queued-{number_of(run_id)}-{run_id[-4:]}"
    issue_ticket(context, run_id, request, claimed)
    with in_tmux(tmux, session, archive, "wait", run_id) as (worker, channel):
        record: QueueRecord = {
            **run_spec(run_id, request),
            "queued": time.time(),
            "waiter": worker.identity(),
            "waits_for": waits_for,
            "ending": None,
            "resumes": request["resumed"]["run"] if request["resumed"] else None,
            "requeued": earlier.record.get("requeued", 0) + 1 if earlier else 0,
        }
        entry = QueuedLaunch(workspace, record)
        entry.save()
        channel.send({"request": request, "place": context.place, "env": dict(os.environ)})
        channel.receive()
    return entry


def main(archive: Path, run_id: str) -> None:
    with handoff.connect(run_id) as channel:
        given = channel.receive()
        entry = QueuedLaunch.load(Workspace.of_agent(archive), run_id)
        assert entry, "launch saves the record before it hands over the request"
        context = _Waiting(given["place"], given["request"]["secrets"])
        # Give the job the environment of the command that queued it, and not tmux's.
        os.environ.clear()
        os.environ.update(given["env"])
        channel.send("waiting")
    try:
        context.cancellable = True
        context.pause(0)
        _launch_in_turn(context, entry, given["request"])
    except _Cancelled:
        if context.signals.cause() in ON_PURPOSE:
            _end(entry, {"state": "stopped", "message": "", "hint": ""})
    except (DflashctlError, OSError) as raised:
        if shutting_down():
            return
        error = explained(raised, context.place["workspace"])
        message, hint = redact(error.message), redact(error.hint)
        _end(entry, {"state": "failed", "message": message, "hint": hint})
        if given["request"]["resumed"]:
            notify_unstarted(context, given["request"], judge_queued(entry))
        leave_unstarted(given["request"], context.signals.stopping)


def _launch_in_turn(context: _Waiting, entry: QueuedLaunch, request: LaunchRequest) -> None:
    tmux = Tmux(context.place, request["secrets"])
    while True:
        with exclusive(context, tmux):
            takeover = Takeover(context, tmux, request)
            if not (waits_for := obstacle(context.workspace, takeover, entry.turn)):
                if shutting_down():
                    return  # the run ahead has ended only for that, so this launch is lost with it
                plan = plan_launch(context, takeover)
                context.cancellable = False
                replace_run(context, tmux, takeover, plan, entry.id)
                entry.path.unlink()
                return
        if waits_for.text != entry.record["waits_for"]:
            entry.record["waits_for"] = waits_for.text
            with suppress(OSError):
                entry.save()
        context.notice(f"{entry.tag} waits for {waits_for.text}")
        if not waits_for.process:
            context.pause(_RECHECK_SECONDS)
        while waits_for.process and waits_for.process.alive():
            context.pause(_POLL)


def _end(entry: QueuedLaunch, ending: Ending) -> None:
    unfinished.discard(entry.workspace, entry.id)
    entry.record["ending"] = ending
    entry.save()


class _Cancelled(BaseException):
    pass


class _Waiting(Context):
    """The worker's context: notices go to the pane, and a signal ends the wait."""

    def __init__(self, place: Place, secrets: list[str]) -> None:
        super().__init__(Channel(bytes, len), place, ExitStack())
        learn(secrets)
        self.cancellable = False
        self._shown = ""
        self.signals = Signals(self._cancel)

    def notice(self, text: str) -> None:
        if text != self._shown:
            self._shown = text
            with suppress(OSError):
                os.write(1, f"{redact(text)}\n".encode(errors="replace"))

    def pause(self, seconds: float) -> None:
        if self.signals.stopping():
            raise _Cancelled
        time.sleep(seconds)

    def _cancel(self) -> None:
        if self.cancellable:  # raise at once, since it may be blocked on a lock
            self.cancellable = False
            raise _Cancelled
