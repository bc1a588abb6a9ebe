"""A process in tmux that holds a queued launch, or a whole sweep, and starts each in its turn.

It holds them in memory, since their secrets may not be stored.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ..common.errors import DflashctlError, explained
from ..common.messages import Place
from ..common.protocol import Channel
from ..common.requests import LaunchRequest
from ..common.secrets import learn
from ..common.text import redact
from ..health.verdict import judge_queued
from ..store import unfinished
from ..store.claims import claimant, take_place, waiter_ahead
from ..store.context import Context
from ..store.queue import Ending, QueuedLaunch, changing_queue
from ..store.workspace import Workspace
from ..supervisor import handoff
from ..supervisor.group_watch import leave_unstarted
from ..supervisor.signals import ON_PURPOSE, Signals
from ..system.systemd import shutting_down
from ..system.tmux import Tmux
from .enqueue import Queued, withdraw
from .free_gpus import MAX_POLLED
from .start import exclusive, replace_run
from .takeover import Takeover
from .turns import Seat, Wait, must_pick_again, take_turn
from .unattended import notify_unstarted

_POLL = 0.1
# A stranger's memory shows only in nvidia-smi, which is asked less often the longer it stays.
_FIRST_RECHECK, _LAST_RECHECK = 0.1, 2.0


def main(archive: Path, first_id: str) -> None:
    workspace = Workspace.of_agent(archive)
    with handoff.connect(first_id) as channel:
        given = channel.receive()
        try:
            entries = [QueuedLaunch(workspace, record) for record in channel.receive()]
        except (EOFError, ConnectionError):
            withdraw(workspace, given["new"])
            return
        launches = [Queued(*fields) for fields in given["launches"]]
        context = _Waiting(given["place"], launches[0].request["secrets"])
        # Give the job the environment of the command that queued it, and not tmux's.
        os.environ.clear()
        os.environ.update(given["env"])
        place = time.monotonic_ns()
        first = launches[0].request  # a lost run gets its GPUs before the queue that it had
        take_place(place if first["need_gpus"] or first["resumed"] else None)
        with suppress(OSError):
            channel.send("waiting")
    left = {entry.id: entry for entry in entries}
    try:
        for entry, one in zip(entries, launches):
            seat = Seat(entry.turn, place, one.replaces, one.prefers, left.keys())
            _serve(context, entry, one.request, seat)
            del left[entry.id]
    except _Cancelled:
        if context.signals.cause() in ON_PURPOSE:
            _end(workspace, [*left.values()], {"state": "stopped", "message": "", "hint": ""})
    except _ShuttingDown:
        pass  # what is left is lost, and `resume` brings it back


def _serve(context: _Waiting, entry: QueuedLaunch, request: LaunchRequest, seat: Seat) -> None:
    """Start one launch in its turn, or record why it could not start."""
    try:
        context.cancellable = True
        context.pause(0)
        _launch_in_turn(context, entry, request, seat)
    except (DflashctlError, OSError) as raised:
        context.cancellable = False
        if shutting_down():
            raise _ShuttingDown from None
        error = explained(raised, context.place["workspace"])
        message, hint = redact(error.message), redact(error.hint)
        _end(context.workspace, [entry], {"state": "failed", "message": message, "hint": hint})
        if request["resumed"]:
            notify_unstarted(context, request, judge_queued(entry))
        leave_unstarted(request, context.signals.stopping)


def _launch_in_turn(
    context: _Waiting, entry: QueuedLaunch, request: LaunchRequest, seat: Seat
) -> None:
    tmux, recheck = Tmux(context.place, request["secrets"]), _FIRST_RECHECK
    while _is_wanted(entry):
        with exclusive(context, tmux, picking=bool(request["need_gpus"])):
            claims = _claims(seat)
            takeover = Takeover(context, tmux, request)
            wait = take_turn(context, takeover, seat)
            with changing_queue(context.workspace):
                if not _is_wanted(entry):
                    return
                if not isinstance(wait, Wait):
                    if shutting_down():  # the run ahead has ended only for that
                        raise _ShuttingDown
                    if must_pick_again(takeover):
                        take_place(seat.place)
                        takeover.stop()
                        continue
                    context.cancellable = False
                    replace_run(context, tmux, takeover, wait, entry.id)
                    entry.path.unlink(missing_ok=True)
                    return
                take_place(seat.place if wait.for_gpus else None)
                recheck = min(recheck * 1.2, _LAST_RECHECK)
                if wait.text != entry.record["waits_for"]:
                    entry.record["waits_for"], recheck = wait.text, _FIRST_RECHECK
                    with suppress(OSError):
                        entry.save()
        context.notice(f"{entry.tag} waits for {wait.text}")
        over = _end_of(wait, seat, claims, recheck)
        while not over() and _is_wanted(entry):
            context.pause(_POLL)


def _end_of(wait: Wait, seat: Seat, claims: object, recheck: float) -> Callable[[], bool]:
    """Return a cheap test of whether the launch should look at its turn again."""
    due = time.monotonic() + recheck
    if wait.for_gpus and wait.processes == [None] and waiter_ahead(seat.place) is not None:
        return lambda: waiter_ahead(seat.place) is None
    return lambda: (
        any(not one.alive() if one else time.monotonic() > due for one in wait.processes)
        or (wait.for_gpus and _claims(seat) != claims)
    )


def _claims(seat: Seat) -> object:
    return waiter_ahead(seat.place), *map(claimant, range(MAX_POLLED))


def _is_wanted(entry: QueuedLaunch) -> bool:
    """Whether nobody has cancelled it. On a full disk, `stop` does so by removing its record."""
    stored = QueuedLaunch.load(entry.workspace, entry.id)
    return not stored.record["ending"] if stored else entry.path.exists()


def _end(workspace: Workspace, entries: list[QueuedLaunch], ending: Ending) -> None:
    with changing_queue(workspace):
        entries = list(filter(_is_wanted, entries))
        unfinished.discard(workspace, *(entry.id for entry in entries))
        for entry in entries:
            entry.record["ending"] = ending
            with suppress(OSError):
                entry.save()


class _Cancelled(BaseException):
    pass


class _ShuttingDown(BaseException):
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
