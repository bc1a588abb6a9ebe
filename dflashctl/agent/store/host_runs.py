"""The live runs of all workspaces on the host, and the GPUs that each was given."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..system.processes import Process
from ..system.tmux import Pane
from .runs import Run, live_runs
from .salvage import daemon_of
from .workspace import Workspace


def supervised_run(pane: Pane) -> Run | None:
    """Return the run whose supervisor is in this pane, in any workspace."""
    process = Process.find(pane.pid)
    found = daemon_of(process, "supervise") if process else None
    return Run.load(Workspace.of_agent(found[0]), found[1]) if found else None


def runs_elsewhere(workspace: Workspace, panes: Iterable[Pane]) -> list[Run]:
    """Return the live runs of this user's other workspaces. Other users' show only in claims."""
    runs = filter(None, map(supervised_run, panes))
    return [run for run in runs if not is_in(workspace, run)]


def runs_on_host(workspace: Workspace, panes: Iterable[Pane]) -> list[Run]:
    return live_runs(workspace) + runs_elsewhere(workspace, panes)


def is_in(workspace: Workspace, run: Run) -> bool:
    return workspace.private.exists() and os.path.samefile(run.workspace.private, workspace.private)
