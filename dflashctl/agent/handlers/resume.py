"""The host's half of `resume`, and of the unit that `setup` installs for `on_reboot`."""

from __future__ import annotations

import time

from ..common import requests
from ..common.messages import RunSpec
from ..common.requests import BootUnit, ResumeRequest, ResumeResult
from ..common.text import redact
from ..health.judge import status_of
from ..health.reporting import POLL
from ..launch.confirm import confirm_start
from ..launch.enqueue import ITS_TURN
from ..launch.start import count_gpus, exclusive, store_agent
from ..resume.boot_unit import Unit, UnitState
from ..resume.lost import find_lost
from ..resume.requeue import request_again, requeue
from ..store.context import Context, handles
from ..store.lookup import run_or_queued
from ..store.queue import QueuedLaunch
from ..store.runs import Run, new_run_id, number_of
from ..system.processes import Process
from ..system.tmux import Tmux

_START_TIMEOUT = 60.0


@handles(requests.RESUME)
def resume(context: Context, request: ResumeRequest) -> ResumeResult:
    workspace, patterns, laptop = context.workspace, request["patterns"], request["settings"]
    for tag in patterns:
        if not set("*?[") & set(tag):
            run_or_queued(context, tag)  # a typo must not read as "nothing to resume"
    if not workspace.records.is_dir():
        return {"resumed": [], "not_resumed": [], "older": []}
    tmux = Tmux(context.place, laptop["secrets"], context.notice)
    variables = request["variables"]
    with exclusive(context, tmux):
        found = find_lost(workspace, patterns, context.place.get("owner"))
        chosen = [lost for lost in found if patterns or lost.recent]
        queued, refused = requeue(
            context,
            tmux,
            chosen,
            lambda lost: request_again(lost, laptop, context.place, variables),
        )
    for one in refused:  # elsewhere `reason` is a fixed word, which replies leave unmasked
        one["reason"] = redact(one["reason"])
    older = [lost.launch.tag for lost in found if not (patterns or lost.recent)]
    statuses = [
        confirm_start(context, one)[0] if isinstance(one, Run) else status_of(one)
        for one in _once_looked_at(context, queued)
    ]
    return {"resumed": statuses, "not_resumed": refused, "older": list(dict.fromkeys(older))}


def _once_looked_at(context: Context, entries: list[QueuedLaunch]) -> list[Run | QueuedLaunch]:
    """Wait until each launch has started, or its worker has found what holds it up."""
    deadline = time.monotonic() + _START_TIMEOUT
    held_up: set[Process | None] = {None}  # the workers that wait, and so look at nothing further
    found = []
    for entry in entries:
        while isinstance(now := entry.refreshed(), QueuedLaunch) and now.waiting() not in held_up:
            if now.record["waits_for"] != ITS_TURN or time.monotonic() > deadline:
                held_up.add(now.waiting())
            else:
                context.pause(POLL)
        found.append(now)
    return found


@handles(requests.LOST_LAUNCHES)
def lost_launches(context: Context, patterns: list[str]) -> list[RunSpec]:
    """Return what `resume` would start of the group that the command named."""
    found = find_lost(context.workspace, patterns, context.place.get("owner"))
    chosen = [lost.launch for lost in found if patterns or lost.recent]
    return [one.spec for one in chosen if one.belongs(None, context.place["group"])]


@handles(requests.BOOT_UNIT)
def boot_unit(context: Context, _: None) -> BootUnit:
    return Unit(context.workspace).describe()


@handles(requests.SET_BOOT_UNIT)
def set_boot_unit(context: Context, wanted: bool) -> None:
    workspace = context.workspace
    if not wanted:
        Unit(workspace).remove()
        return
    workspace.create(context.place)
    last = number_of(new_run_id(workspace)) - 1
    state = UnitState(done_in="", installed_after=last, gpus=count_gpus(context.place))
    Unit(workspace).install(store_agent(workspace), state)
