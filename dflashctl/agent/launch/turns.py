"""Decide whether a queued launch may start now, and on which GPUs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..common.errors import CheckFailed, DriverError
from ..common.requests import LaunchRequest
from ..common.text import count, some
from ..store.claims import waiter_ahead
from ..store.context import Context
from ..store.queue import QueuedLaunch, Turn, waiting_launches
from ..store.runs import Launch, Run
from ..store.workspace import Workspace
from ..system.env_file import with_env_file
from ..system.environment import job_environment
from ..system.processes import Process
from .free_gpus import MAX_POLLED, given_to, taken_gpus, usable_gpus
from .preflight import Plan
from .start import plan_launch
from .takeover import Takeover


class Seat(NamedTuple):
    """Where a launch stands in the queue."""

    turn: Turn | None  # in its workspace; None if it has only just arrived
    place: int  # among all that wait for this host's GPUs
    replaces: Sequence[str] = ()  # the ids of the runs that it stops, and does not wait for
    prefers: Sequence[int] = ()  # the GPUs that it had before a reboot
    ignored: Collection[str] = ()  # the queued launches that are known not to come first


class Wait(NamedTuple):
    text: str
    # It lasts at least until one of these ends. None stands for something that must be polled.
    processes: Sequence[Process | None]
    for_gpus: bool = False  # then later launches get no GPU before this one


def take_turn(
    context: Context, takeover: Takeover, seat: Seat, checked: Plan | None = None
) -> Wait | Plan:
    """Return what the launch waits for, or its plan. The caller holds the lock of launches."""
    request = takeover.request
    if wait := _in_its_session(context.workspace, takeover, seat):
        return wait
    if needed := request["need_gpus"]:
        picked = _pick_gpus(context, takeover, seat, needed)
        if isinstance(picked, Wait):
            return picked
        request["gpus"] = picked
        return plan_launch(context, takeover)
    plan = checked or plan_launch(context, takeover)
    return _for_given_gpus(takeover, plan) or plan


def must_pick_again(takeover: Takeover) -> bool:
    """Whether the run that gives way named no GPUs. Only its end shows what memory was its own."""
    unnamed = (run for run in takeover.leaving if run.gpu_ids is None)
    return bool(takeover.request["need_gpus"]) and any(map(Run.alive, unnamed))


def require_its_group_ahead(workspace: Workspace, takeover: Takeover, group: str) -> None:
    """Refuse to queue behind other work, since the members' turns would not come together."""
    queue = _competing(workspace, takeover.request)
    ahead: list[Launch] = [*filter(Run.active, takeover.leaving), *queue]
    if takeover.has_foreign_panes() or not all(one.belongs(None, group) for one in ahead):
        raise CheckFailed(
            f"the session {takeover.request['session']} has work that is not {group}'s",
            "a group queues only behind its own runs: wait for that work, or use --session",
        )


def _in_its_session(workspace: Workspace, takeover: Takeover, seat: Seat) -> Wait | None:
    for entry in reversed(_competing(workspace, takeover.request, seat.ignored)):
        if (not seat.turn or entry.turn < seat.turn) and (worker := entry.waiting()):
            # A sweep's worker outlives each of its trials.
            process = None if entry.spec.get("trial") else worker
            return Wait(f"the queued launch of {entry.tag}", [process])
    for run in takeover.leaving:
        if run.id not in seat.replaces and run.active():
            return Wait(f"the run of {run.tag}", [run.supervisor()])
    if takeover.has_foreign_panes():
        return Wait(f"the end of the tmux session {takeover.request['session']}", [None])
    return None


def _competing(
    workspace: Workspace, request: LaunchRequest, ignored: Collection[str] = ()
) -> list[QueuedLaunch]:
    session, tag = request["session"], request["tag"]
    return waiting_launches(workspace, lambda e: e.session == session or e.tag == tag, ignored)


def _pick_gpus(context: Context, takeover: Takeover, seat: Seat, needed: int) -> Wait | list[int]:
    """Serve strictly in order, so that a large request is not starved by small ones."""
    wanted, place = count(needed, "GPU"), context.place
    if waiter_ahead(seat.place) is not None:
        return Wait(f"{wanted}, behind launches that asked earlier", [None], for_gpus=True)
    request = with_env_file(takeover.request, takeover.request["env_file"], place)
    try:
        gpus = usable_gpus(place, job_environment(request, None, place))
    except DriverError as error:
        return Wait(f"the driver: {error.message}", [None], for_gpus=True)
    if len(gpus) < needed:
        return Wait(f"{wanted}, and the host has {count(len(gpus), 'working GPU')}", [None])
    taken = taken_gpus(gpus, takeover.staying, takeover.leaving)
    free = [gpu["index"] for gpu in gpus if gpu["index"] not in taken]
    if len(free) < needed:
        holders = some(list(dict.fromkeys(one.by for one in taken.values())))
        text = f"{wanted} ({len(free)} free); the others are taken by {holders}"
        return Wait(text, [one.process for one in taken.values()], for_gpus=True)
    had = {*seat.prefers, *(index for run in takeover.leaving for index in run.gpu_ids or ())}
    return sorted(sorted(free, key=lambda index: index not in had)[:needed])


def _for_given_gpus(takeover: Takeover, plan: Plan) -> Wait | None:
    """Keep a launch that chose its own GPUs, or none, off those that the queue has given out."""
    if takeover.request["member"]:  # the members of a group have to start together
        return None
    for index in range(MAX_POLLED) if plan.gpu_ids is None else plan.gpu_ids:
        if taken := given_to(index, takeover.staying, picked=True):
            return Wait(f"GPU {index}, which {taken.by} has", [taken.process], for_gpus=True)
    return None
