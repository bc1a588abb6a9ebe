"""The host's half of `launch`: from stopping the old run to confirming the new one."""

from __future__ import annotations

import time

from ..common import requests
from ..common.messages import LaunchResult
from ..common.requests import LaunchRequest
from ..launch.confirm import TAIL_LINES, await_start
from ..launch.enqueue import Queued, cancel, enqueue, with_own_session
from ..launch.free_gpus import warn_of_shared_gpus
from ..launch.import_check import warn_of_imports
from ..launch.others import mind_others
from ..launch.preflight import Plan
from ..launch.start import exclusive, plan_launch, replace_run
from ..launch.takeover import Takeover
from ..launch.turns import Seat, Wait, must_pick_again, require_its_group_ahead, take_turn
from ..logs.search import Search
from ..resume.prepare import prepare_for_a_reboot
from ..store.context import Context, handles
from ..store.lookup import require_run
from ..store.queue import QueuedLaunch, waiting_launches
from ..store.runs import Run, new_run_id
from ..system.tmux import Tmux


@handles(requests.CHECK_LAUNCH)
def check_launch(context: Context, request: LaunchRequest) -> None:
    tmux = Tmux(context.place, request["secrets"])
    with exclusive(context, tmux):
        _check(context, Takeover(context, tmux, request))


@handles(requests.LAUNCH)
def launch(context: Context, request: LaunchRequest) -> LaunchResult:
    tmux = Tmux(context.place, request["secrets"], context.notice)
    request = with_own_session(request)
    started: Run | QueuedLaunch
    with exclusive(context, tmux, picking=bool(request["need_gpus"])):
        takeover = Takeover(context, tmux, request)
        plan, waits_for = _check(context, takeover)
        warn_of_imports(context, request, plan)
        prepare_for_a_reboot(context, request)
        run_id = new_run_id(context.workspace)
        context.pause(0)
        cancel(context, _superseded(context, request))
        if not waits_for and must_pick_again(takeover):
            takeover.stop()
            request["gpus"] = None
            takeover = Takeover(context, tmux, request)
            plan, waits_for = _check(context, takeover)
        if waits_for:
            queued = Queued(run_id, request, _replaced(takeover))
            [started] = enqueue(context, tmux, [queued], waits_for.text)
        else:
            warn_of_shared_gpus(context, plan.gpu_ids, takeover.staying, takeover.leaving)
            started = replace_run(context, tmux, takeover, plan, run_id)
    return await_start(context, started, request["wait"], request["timeout"])


@handles(requests.LOG_TAIL)
def log_tail(context: Context, tag: str) -> list[str]:
    return Search(require_run(context, tag).log).history(TAIL_LINES, final=True)


def _check(context: Context, takeover: Takeover) -> tuple[Plan, Wait | None]:
    """Raise if the launch may not go ahead. If it queues, also return what it has to wait for."""
    request = takeover.request
    plan = plan_launch(context, takeover)
    mind_others(context, request, [request["tag"]], [] if request["after"] else takeover.leaving)
    if not request["after"]:
        takeover.check()
        if not request["need_gpus"]:
            return plan, None
    ignored = [entry.id for entry in _superseded(context, request)]
    seat = Seat(None, time.monotonic_ns(), _replaced(takeover), ignored=ignored)
    turn = take_turn(context, takeover, seat, plan)
    if not isinstance(turn, Wait):
        if request["after"]:
            takeover.check()
        return turn, None
    if request["member"]:
        require_its_group_ahead(context.workspace, takeover, request["member"]["group"])
    return plan, turn


def _superseded(context: Context, request: LaunchRequest) -> list[QueuedLaunch]:
    """Return the queued launches of its own tag, which a launch that needs GPUs cancels."""
    if request["after"] or not request["need_gpus"]:
        return []
    return waiting_launches(context.workspace, lambda one: one.tag == request["tag"])


def _replaced(takeover: Takeover) -> list[str]:
    """Return the runs that a launch stops when its GPUs are free: those of its tag, as of now."""
    return [] if takeover.request["after"] else [run.id for run in takeover.leaving]
