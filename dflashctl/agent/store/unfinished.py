"""What it takes to start a launch again, kept for as long as a reboot could lose it.

A launch has a ticket from its start or its queueing until it ends, is stopped, or is replaced.
`resume` reads only tickets, so its cost does not grow with the history.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

from ..common.files import read_record, sync_folder, write_record
from ..common.messages import Place
from ..common.requests import LaunchRequest
from ..common.shapes import NUMBER
from ..system.systemd import this_boot
from .index import ids_in
from .workspace import Workspace

# The rest of the agent's environment may hold anybody's secrets, so it is not stored.
_KEPT_VARIABLES = (
    *("HOME", "LANG", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "SHELL"),
    *("TMPDIR", "TMUX_TMPDIR", "USER"),
)


class Ticket(TypedDict):
    id: str
    boot: str
    request: LaunchRequest  # without secrets, or the command and arguments, which its record has
    place: Place
    environment: dict[str, str]
    gpus: int  # how many the host had, with `on_reboot: resume`
    claimed: bool  # a `resume` has begun on it, so the next one finishes that, whatever its age
    refusal: str | None  # why the host did not resume it at boot


_SHAPE = {
    "boot": str,
    "request": {"env": {str: str}, "from_laptop": [str], "policy": dict, "stop_timeout": NUMBER},
    "place": {"workspace": str},
    "environment": {str: str},
    "gpus": int,
    "claimed": bool,
    "refusal": (str, None),
}
# What the keys that were added to a request later mean in an older ticket.
_DEFAULTS: dict[str, object] = {
    **dict.fromkeys(["owner", "job", "need_gpus", "trial", "smoke", "timeout"]),
    "protect_runs": False,
    "variables": {},
}


def issue(
    workspace: Workspace,
    run_id: str,
    request: LaunchRequest,
    place: Place,
    gpus: int,
    claimed: bool,
) -> None:
    stored = request.copy()
    stored["env"] = {n: v for n, v in request["env"].items() if n not in request["from_laptop"]}
    stored["secrets"], stored["command"], stored["args"] = [], "", []
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    ticket = Ticket(
        id=run_id,
        boot=this_boot(),
        request=stored,
        place={**place, "group": None},
        environment={name: v for name, v in kept.items() if v not in request["secrets"]},
        gpus=gpus,
        claimed=claimed,
        refusal=None,
    )
    if (last := _boots(workspace)[-1:]) != [ticket["boot"]]:
        write_record(_boots_path(workspace), {"boots": [*last, ticket["boot"]]})
    save(workspace, ticket)


def save(workspace: Workspace, ticket: Ticket) -> None:
    write_record(_path(workspace, ticket["id"]), ticket)


def load(workspace: Workspace, run_id: str) -> Ticket | None:
    """Return a launch's ticket. Without one, or with a damaged one, it is resumed only by name."""
    ticket = read_record(_path(workspace, run_id), shape={**_SHAPE, "id": run_id})
    return cast(Ticket, {**ticket, "request": _DEFAULTS | ticket["request"]}) if ticket else None


def tickets(workspace: Workspace) -> list[Ticket]:
    return list(filter(None, (load(workspace, name) for name in ids_in(_folder(workspace)))))


def discard(workspace: Workspace, run_id: str) -> bool:
    """Remove a ticket so that no power cut brings it back. Return whether there was one."""
    with suppress(OSError):
        _path(workspace, run_id).unlink()
        sync_folder(_folder(workspace))
        return True
    return False


def last_boot(workspace: Workspace) -> str | None:
    """Return the latest boot before this one in which anything was launched."""
    return next((boot for boot in _boots(workspace)[::-1] if boot != this_boot()), None)


def _boots(workspace: Workspace) -> list[str]:
    record = read_record(_boots_path(workspace), shape={"boots": [str]})
    return record["boots"] if record else []


def _boots_path(workspace: Workspace) -> Path:
    return workspace.private / "boots.json"


def _folder(workspace: Workspace) -> Path:
    return workspace.private / "unfinished"


def _path(workspace: Workspace, run_id: str) -> Path:
    return _folder(workspace) / f"{run_id}.json"
