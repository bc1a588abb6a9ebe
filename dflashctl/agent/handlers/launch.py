"""The host's half of `launch`: from stopping the old run to confirming the new one."""

from __future__ import annotations

from ..common import requests
from ..common.errors import CheckFailed
from ..common.messages import JobEnv, LaunchResult
from ..common.requests import LaunchRequest
from ..common.text import some
from ..launch.confirm import TAIL_LINES, await_start
from ..launch.import_check import warn_of_imports
from ..launch.preflight import Plan
from ..launch.queue_worker import enqueue, obstacle, require_its_group_ahead
from ..launch.start import exclusive, plan_launch, replace_run, store_agent
from ..launch.takeover import Obstacle, Takeover
from ..launch.unattended import require_private
from ..logs.search import Search
from ..resume.boot_unit import Unit
from ..store.context import Context, handles
from ..store.lookup import require_run
from ..store.queue import QueuedLaunch
from ..store.runs import Run, new_run_id
from ..system.env_file import with_env_file
from ..system.tmux import Tmux


@handles(requests.CHECK_LAUNCH)
def check_launch(context: Context, request: LaunchRequest) -> None:
    tmux = Tmux(context.place, request["secrets"])
    with exclusive(context, tmux):
        _check(context, Takeover(context, tmux, request))


@handles(requests.LAUNCH)
def launch(context: Context, request: LaunchRequest) -> LaunchResult:
    tmux = Tmux(context.place, request["secrets"], context.notice)
    started: Run | QueuedLaunch
    with exclusive(context, tmux):
        takeover = Takeover(context, tmux, request)
        plan, waits_for = _check(context, takeover)
        warn_of_imports(context, request, plan)
        if request["on_reboot"] == "resume":
            _prepare_for_a_reboot(context, request)
        run_id = new_run_id(context.workspace)
        if waits_for:
            context.pause(0)
            started = enqueue(context, tmux, request, waits_for.text, run_id)
        else:
            started = replace_run(context, tmux, takeover, plan, run_id)
    return await_start(context, started, request["wait"], request["timeout"])


@handles(requests.LOG_TAIL)
def log_tail(context: Context, tag: str) -> list[str]:
    return Search(require_run(context, tag).log).history(TAIL_LINES, final=True)


def _check(context: Context, takeover: Takeover) -> tuple[Plan, Obstacle | None]:
    """Raise if the launch may not go ahead. With --after, also return what it has to wait for."""
    request = takeover.request
    plan = plan_launch(context, takeover)
    waits_for = obstacle(context.workspace, takeover) if request["after"] else None
    if not waits_for:
        takeover.check()
    elif request["member"]:
        require_its_group_ahead(context.workspace, takeover, request["member"]["group"])
    return plan, waits_for


def _prepare_for_a_reboot(context: Context, request: LaunchRequest) -> None:
    """Update the unit's agent, and say now what would fail at boot, when nobody is there."""
    unit, prefix = Unit(context.workspace), "this run will not resume at boot"
    if (found := unit.describe())["installed"]:
        unit.use_agent(store_agent(context.workspace))
    at_boot = with_env_file(
        JobEnv(python="", env={}, secrets=[]), request["env_file"], context.place
    )
    if found["problem"]:
        context.notice(f"{prefix}: {found['problem']}; {found['fix'] or 'run `dflashctl setup`'}")
    elif request["member"]:
        context.notice(f"{prefix}: a group is resumed from the laptop, with `dflashctl resume`")
    try:
        require_private(context, request)
    except CheckFailed as error:
        context.notice(f"{prefix}: {error.message}; `chmod go-w` prevents that")
    if lacking := [name for name in request["from_laptop"] if not at_boot["env"].get(name)]:
        context.notice(
            f"{prefix}: it takes {some(lacking)} from the laptop, whose secrets are never stored; "
            "put that in a file on the host, and set `env_file`"
        )
