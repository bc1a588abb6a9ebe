"""What a launch would replace in a tmux session, and whether that takes a confirmation."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterator

from ..common.errors import NeedsConfirmation, UsageError
from ..common.requests import LaunchRequest
from ..common.text import some
from ..health.judge import Judge
from ..store.context import Context
from ..store.host_runs import is_in, supervised_run
from ..store.owners import is_anothers
from ..store.runs import Run, live_runs, runs_where
from ..supervisor.stopping import gpu_memory_released, stop_runs
from ..system.processes import Process, all_processes, with_descendants
from ..system.terminate import terminate
from ..system.tmux import Tmux

_CONFIRM_AFTER = 30 * 60


class Takeover:
    """The runs and panes that must stop before a tag can run in a session, and those that stay."""

    def __init__(self, context: Context, tmux: Tmux, request: LaunchRequest) -> None:
        self._context, self._tmux, self.request = context, tmux, request
        session, workspace = request["session"], context.workspace
        panes = tmux.panes()
        own = live_runs(workspace)
        supervised = {pane: run for pane in panes if (run := supervised_run(pane))}
        elsewhere = [run for run in supervised.values() if not is_in(workspace, run)]
        # Prefer the session of a run's pane to the recorded one, since sessions can be renamed.
        places = {run.id: pane.session for pane, run in supervised.items()}
        self._own = [
            run
            for run in own
            if places.get(run.id, run.session) == session or run.tag == request["tag"]
        ]
        self._foreign_runs = [run for run in elsewhere if places[run.id] == session]
        self.leaving = self._own + self._foreign_runs
        self.staying = [run for run in own + elsewhere if run not in self.leaving]

        supervisors = {run.record["supervisor"]["pid"] for run in self.leaving}
        # tmux lists a pane for a moment after its supervisor has exited.
        if any(pane.session == session and not Process.find(pane.pid) for pane in panes):
            last = next(runs_where(workspace, lambda run: run.session == session), None)
            if last and not Process.find(pid := last.record["supervisor"]["pid"]):
                supervisors.add(pid)
        self._foreign_panes = [
            p for p in panes if p.session == session and p.pid not in supervisors
        ]

    def has_foreign_panes(self) -> bool:
        return any(not pane.dead for pane in self._foreign_panes)

    def check(self) -> None:
        request, processes = self.request, all_processes()
        foreign = self._pane_processes(processes)
        to_end = foreign.union(*(run.job(processes) for run in self.leaving))
        if any(process.pid == os.getpid() for process in to_end):
            raise UsageError(
                f"this command runs inside what it would stop, in session {request['session']}",
                "run it from another terminal, or pick another --session",
            )
        if self.leaving or self._foreign_panes:
            self._try_tmux()
        if request["force"]:
            return
        for question, message in self._questions(foreign):
            if question not in request["confirmed"]:
                raise NeedsConfirmation(message, question)

    def stop(self) -> None:
        context = self._context
        timeout = 0 if self.request["now"] else self.request["stop_timeout"]
        stop_runs(context, self.leaving, timeout)
        if self._foreign_panes:
            context.notice(f"stopping everything in session {self.request['session']}")
            with gpu_memory_released(context, self._pane_processes(all_processes())):
                terminate(self._pane_processes, timeout, context.notice)
        self._tmux.kill_session(self.request["session"])

    def _try_tmux(self) -> None:
        """Start a session that ends at once, to learn in time if tmux cannot start one."""
        quiet = Tmux(self._context.place, self.request["secrets"])
        quiet.new_session(f"dflashctl-check-{os.urandom(4).hex()}", [sys.executable, "-V"])

    def _questions(self, foreign: set[Process]) -> Iterator[tuple[str, str]]:
        """Yield an id and a message for each thing that the user has to agree to stop."""
        session = f"the tmux session {self.request['session']}"
        for run in self._foreign_runs:
            whose = f", for {run.owner}" if run.owner else ""
            where = f"another workspace, {run.workspace.root}{whose}"
            yield run.id, f"{session} runs {run.tag} of {where}"
        if self._foreign_panes:
            # The oldest processes are the ones that will still be there when the answer arrives.
            oldest = sorted(foreign, key=lambda process: (process.started, process.pid))
            labels = some([p.label() for p in oldest if p.name != "sleep"][:3]) or "a dead pane"
            question = f"panes-{zlib.crc32(os.fsencode(labels))}"
            yield question, f"{session} holds what dflashctl did not start: {labels}"
        for run in self._own:
            if self._context.place.get("protect_runs") and is_anothers(run, self.request["owner"]):
                continue  # `mind_others` has asked
            if run.tag != self.request["tag"] and _is_long_running(run):
                progress = f"has made progress for over {_CONFIRM_AFTER // 60} minutes"
                yield run.id, f"{session} runs {run.tag}, which is healthy and {progress}"

    def _pane_processes(self, processes: list[Process]) -> set[Process]:
        """Return the processes of the panes, including those that detached from them."""
        if not self._foreign_panes:
            return set()
        leaders = {pane.pid for pane in self._foreign_panes if not pane.dead}
        marks = {(pane.id, str(pane.server)) for pane in self._foreign_panes}

        def belongs(process: Process) -> bool:
            env = process.environment()
            mark = (env.get("TMUX_PANE"), "".join(env.get("TMUX", "").split(",")[-2:-1]))
            # Another tmux server that was started from the pane has sessions of its own.
            return (process.session in leaders or mark in marks) and process.name != "tmux: server"

        return with_descendants(filter(belongs, processes), processes)


def _is_long_running(run: Run) -> bool:
    judge = Judge(run)
    if judge.status()["state"] != "running":
        return False
    evidence = judge.evidence
    first = evidence.seen.first_progress or evidence.tracker.first_progress
    last = evidence.last_progress
    return first is not None and last is not None and last - first > _CONFIRM_AFTER
