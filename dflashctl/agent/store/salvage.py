"""What can be known of a launch without its record: from the index, and from its processes."""

from __future__ import annotations

from pathlib import Path

from ..common.messages import RunSpec
from ..system.environment import RUN_VARIABLE, TAG_VARIABLE
from ..system.processes import Process, all_processes
from .index import Index, Summary, number_of
from .workspace import Workspace


def daemon_of(process: Process, mode: str) -> tuple[Path, str] | None:
    """Return the archive and run id of a supervisor ("supervise") or a queue worker ("wait")."""
    words = process.arguments()
    if len(words) < 3 or words[-2] != mode or not words[-3].endswith(".pyz"):
        return None
    return Path(words[-3]), words[-1]


def daemons(mode: str, processes: list[Process]) -> dict[str, Process]:
    """Return the supervisors or the queue workers of all workspaces, by run id."""
    # Each leads its pane's session, unlike the notifier, which has the same arguments.
    leaders = (process for process in processes if process.pid == process.session)
    return {found[1]: process for process in leaders if (found := daemon_of(process, mode))}


def job_variables(run_id: str) -> dict[str, str]:
    """Return the environment of a process of this run's job, if one is alive."""
    envs = (process.environment() for process in all_processes())
    return next((env for env in envs if env.get(RUN_VARIABLE) == run_id), {})


def salvaged_spec(workspace: Workspace, run_id: str, daemon: Process | None) -> RunSpec | None:
    """Return a stand-in for a damaged record, or None if the launch has left no other trace."""
    if not (known := Index.of(workspace).summaries.get(run_id)):
        env = job_variables(run_id)
        if not (env or daemon):
            return None
        known = Summary(env.get(TAG_VARIABLE, f"damaged-{number_of(run_id)}"), "", "", None, None)
    return {
        "id": run_id,
        "tag": known.tag,
        "session": known.session,
        "release": known.release,
        "command": "",
        "args": [],
        "gpus": known.gpus,
        "member": known.member,
    }
