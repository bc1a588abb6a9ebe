"""What a launch does so that the host can resume it at boot."""

from __future__ import annotations

from ..common.errors import CheckFailed
from ..common.messages import JobEnv
from ..common.requests import LaunchRequest
from ..common.text import some
from ..launch.start import store_agent
from ..launch.unattended import require_private
from ..store.context import Context
from ..system.env_file import with_env_file
from .boot_unit import Unit


def prepare_for_a_reboot(context: Context, request: LaunchRequest) -> None:
    """Update the unit's agent, and say now what would fail at boot, when nobody is there."""
    if request["on_reboot"] != "resume":
        return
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
