"""A throwaway workspace inside the real one, and the process that removes it.

That process waits for the agent to close a pipe, so it does its work however the agent ends.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from ..common.errors import HostError
from ..common.trees import delete_tree
from ..store.runs import Run
from ..store.salvage import daemons
from ..store.workspace import Workspace
from ..supervisor.stopping import STOP_SIGNAL
from ..system.processes import all_processes
from ..system.terminate import terminate
from .start import store_agent

# Nothing that the job could save is kept, but it may have shared memory to give back.
_STOP_TIMEOUT = 2.0


class Scratch(Workspace):
    """A workspace for one run, which has the releases of the real one and nothing else."""

    def __init__(self, real: Workspace, run_id: str) -> None:
        super().__init__(_folder(real) / run_id)
        self.run_id, self.objects, self.releases = run_id, real.objects, real.releases

    def remove(self) -> None:
        if run := Run.load(self, self.run_id):
            _end(run)
        with suppress(OSError):  # the next scratch workspace tries again
            delete_tree(self.root)


@contextmanager
def scratch_workspace(real: Workspace) -> Iterator[Scratch]:
    _remove_abandoned(real)
    scratch = Scratch(real, f"1-{os.urandom(8).hex()}")
    argv = [sys.executable, "-I", "-S", "-B", str(store_agent(real)), "scratch", scratch.run_id]
    with Popen(argv, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True):
        scratch.records.mkdir(parents=True)
        if real.data.exists():  # a job may reach it as ../../data
            scratch.data.symlink_to(real.data)
        yield scratch


def main(archive: Path, run_id: str) -> None:
    sys.stdin.buffer.read()
    Scratch(Workspace.of_agent(archive), run_id).remove()


def _folder(real: Workspace) -> Path:
    return real.private / "scratch"


def _remove_abandoned(real: Workspace) -> None:
    """Remove the scratch workspaces whose process has died, as it does in a reboot."""
    names = {path.name for path in _folder(real).glob("*")}
    for name in names - daemons("scratch", all_processes()).keys():
        Scratch(real, name).remove()


def _end(run: Run) -> None:
    """End the job before its supervisor, which adopts the job's orphans."""
    with suppress(HostError):
        if supervisor := run.supervisor():
            supervisor.signal(STOP_SIGNAL)
        terminate(run.job, _STOP_TIMEOUT, lambda _: None)
        if supervisor:
            terminate(lambda _: {supervisor}, 0, lambda _: None)
