"""What it takes to start a launch again, kept for as long as a reboot could lose it.

A launch has a ticket from its start or its queueing until it ends, is stopped, or is replaced.
`resume` reads only tickets, so its cost does not grow with the history.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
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
    "variables": {},
}


def issue(
    workspace: Workspace,
    requests: Mapping[str, LaunchRequest],
    place: Place,
    gpus: int,
    claimed: bool = False,
) -> None:
    """Store a ticket for each of these launches, by its id."""
    boot = this_boot()
    if (last := _boots(workspace)[-1:]) != [boot]:
        write_record(_boots_path(workspace), {"boots": [*last, boot]})
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    for run_id, request in requests.items():
        stored = request.copy()
        stored["env"] = {n: v for n, v in request["env"].items() if n not in request["from_laptop"]}
        stored["secrets"], stored["command"], stored["args"] = [], "", []
        ticket = Ticket(
            id=run_id,
            boot=boot,
            request=stored,
            place={**place, "group": None},
            environment={name: v for name, v in kept.items() if v not in request["secrets"]},
            gpus=gpus,
            claimed=claimed,
            refusal=None,
        )
        write_record(_path(workspace, run_id), ticket, durable=False)
    for folder in (_folder(workspace), workspace.private):
        sync_folder(folder)


def save(workspace: Workspace, ticket: Ticket) -> None:
    write_record(_path(workspace, ticket["id"]), ticket)


def load(workspace: Workspace, run_id: str) -> Ticket | None:
    """Return a launch's ticket. Without one, or with a damaged one, it is resumed only by name."""
    ticket = read_record(_path(workspace, run_id), shape={**_SHAPE, "id": run_id})
    return cast(Ticket, {**ticket, "request": _DEFAULTS | ticket["request"]}) if ticket else None


def ids(workspace: Workspace) -> list[str]:
    return ids_in(_folder(workspace))


def tickets(workspace: Workspace) -> list[Ticket]:
    return list(filter(None, (load(workspace, name) for name in ids(workspace))))


def discard(workspace: Workspace, *run_ids: str) -> bool:
    """Remove tickets so that no power cut brings them back. Return whether there was one."""
    removed = False
    for run_id in run_ids:
        with suppress(OSError):
            _path(workspace, run_id).unlink()
            removed = True
    if removed:
        sync_folder(_folder(workspace))
    return removed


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
