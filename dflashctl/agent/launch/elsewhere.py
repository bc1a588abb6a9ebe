"""The runs on this host outside the workspace, as `top` and `gpus` show them."""

from __future__ import annotations

from contextlib import suppress

from ..common.errors import HostError
from ..common.messages import Gpu, OtherRun
from ..health.judge import status_of
from ..store.claims import claimant
from ..store.context import Context
from ..store.host_runs import runs_elsewhere
from ..store.runs import Run
from ..system.processes import Process
from ..system.tmux import Tmux
from .free_gpus import user_of


def other_runs(context: Context, gpus: list[Gpu]) -> list[OtherRun]:
    """Return the live runs of this user's other workspaces, and the claims of other users."""
    found: list[OtherRun] = []
    supervisors = set()
    with suppress(HostError, OSError):  # with no tmux there are none
        for run in runs_elsewhere(context.workspace, Tmux(context.place, []).panes()):
            found.append(_of_a_workspace(run))
            supervisors.add(run.record["supervisor"]["pid"])
    claims: dict[int, list[int]] = {}
    for gpu in gpus:
        if (pid := claimant(gpu["index"])) is not None and pid not in supervisors:
            claims.setdefault(pid, []).append(gpu["index"])
    return found + [
        _of_a_user(pid, ids) for pid, ids in claims.items() if not _is_ours(pid, context)
    ]


def _is_ours(pid: int, context: Context) -> bool:
    """Whether this is a process that runs from this workspace's copy of the agent."""
    process = Process.find(pid)
    agents = f"{context.workspace.agents}/"
    return not process or any(word.startswith(agents) for word in process.arguments())


def _of_a_workspace(run: Run) -> OtherRun:
    """Leave out its arguments and its log, since that project's secrets cannot be masked here."""
    status = status_of(run)
    return {
        "tag": run.tag,
        "owner": run.owner,
        "workspace": str(run.workspace.root),
        "user": None,
        "state": status["state"],
        "seconds": status["seconds"],
        "progress": status["progress"],
        "gpu_ids": run.gpu_ids,
    }


def _of_a_user(pid: int, gpu_ids: list[int]) -> OtherRun:
    return {
        "tag": None,
        "owner": None,
        "workspace": None,
        "user": user_of(pid),
        "state": None,
        "seconds": None,
        "progress": None,
        "gpu_ids": gpu_ids,
    }
