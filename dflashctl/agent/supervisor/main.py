"""The supervisor: start the job, act on verdicts, restart it if allowed, and record its end."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from ..common.errors import HostError
from ..common.messages import Finding, RunStatus, State
from ..common.text import duration
from ..health.verdict import exit_state, live_state, may_be_stopped
from ..logs.failures import errors_in, failure_of, finding
from ..logs.reader import RESTART_LINE
from ..store.runs import Outcome, Run
from ..store.workspace import Workspace
from ..system.locks import shared
from ..system.terminate import terminate
from . import handoff
from .attempt import Attempt
from .leftovers import Leftovers
from .master_link import MasterLink
from .monitor import Monitor
from .notify import Notifier
from .restarts import Restarts, obstacle
from .stopping import STOP_SIGNAL, wait_for_gpu_memory

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.1
# Wait this long before acting: more threads may die, or the job may end by itself.
_SETTLING_SECONDS = 2.0
_SECONDS_BETWEEN_TRIES = 2.0
_SECONDS_BETWEEN_LEFTOVER_CHECKS = 0.5
_MAX_WAIT = 30 * 60.0


def main(archive: Path, run_id: str) -> None:
    signals = _Signals()
    with handoff.connect(run_id) as channel:
        job: handoff.Job = channel.receive()
        run = Run.load(Workspace.of_agent(archive), run_id)
        assert run, "launch saves the record before it hands over the job"
        notifier = Notifier(run, job)
        # Become a subreaper, so that orphaned processes of the job become our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        supervisor = Supervisor(run, job, signals, notifier)
        with suppress(OSError):
            channel.send("started")
    supervisor.supervise()


class _Signals:
    """Record the signals that stop the job: SIGTERM, Ctrl-C in the pane and `kill-session`."""

    def __init__(self) -> None:
        self.stopping_since: float | None = None
        self.must_terminate = False
        self.interrupted_by: str | None = None
        for number in (STOP_SIGNAL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._handle)
        for number in (signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, lambda *_: None)

    def stopping(self) -> bool:
        return self.stopping_since is not None

    def _handle(self, number: int, _: object) -> None:
        # In a shutdown, the SIGHUP of the dying tmux may come before our own SIGTERM.
        if self.interrupted_by and number == signal.SIGTERM:
            self.interrupted_by = "SIGTERM"
        if number != STOP_SIGNAL and not self.stopping():
            self.must_terminate, self.interrupted_by = True, signal.Signals(number).name
        self.stopping_since = time.monotonic()


class Supervisor:
    def __init__(self, run: Run, job: handoff.Job, signals: _Signals, notifier: Notifier) -> None:
        self._run, self._job, self._signals, self._notifier = run, job, signals, notifier
        self._policy = job["policy"]
        self._monitor = Monitor(run, job)
        self._restarts = Restarts(self._policy["restarts"])
        self._reported: State = "running"
        self._degraded_since: float | None = None
        self._attempt = self._start()

    def supervise(self) -> None:
        with suppress(OSError):
            os.set_blocking(1, False)  # a pane that nobody reads must not block the supervisor
        self._follow()
        while self._restart():
            self._follow()
        outcome = self._outcome()
        with suppress(OSError):
            self._run.release_reserve()
            self._monitor.save()
            self._monitor.save_hook_curves()
            self._run.save_outcome(outcome)
        self._notifier.send(self._monitor.verdict(outcome))
        if not self._left_running or self._signals.stopping():
            self._terminate()  # end any workers that a failed command left on the GPUs
        self._monitor.save_all_curves()

    def _start(self) -> Attempt:
        self._reported, self._degraded_since = "running", None
        self._left_running: list[str] = []
        self._leftovers_checked: float | None = None
        self._master_link = MasterLink(self._run.member if self._restarts.limit else None)
        attempt = Attempt(self._run, self._job)
        if not self._signals.stopping():
            attempt.start(self._monitor.observer.receiver.name)
        return attempt

    def _follow(self) -> None:
        """Monitor the attempt until its work is over, which may go on in the background."""
        signals, attempt, monitor = self._signals, self._attempt, self._monitor
        while attempt.reap() and (signals.stopping() or not attempt.command_code):
            if signals.must_terminate or self._stop_was_abandoned():
                self._terminate()
            monitor.look()
            self._master_link.keep()
            if not signals.stopping():
                monitor.check_for_a_stall()
                if attempt.command_code == 0 and self._only_helpers_are_left():
                    break
                if self._must_intervene():
                    self._terminate()
                    attempt.reap()
                    break
            time.sleep(0 if monitor.analyzer.behind else _POLL)
        self._read_to_the_end()

    def _read_to_the_end(self) -> None:
        """Read the rest of the log, or only its end if someone waits for the run to stop."""
        self._monitor.look(final=True)
        while self._monitor.analyzer.behind:
            if self._signals.stopping():
                with suppress(OSError):
                    self._monitor.analyzer.skip_backlog(final=True)
            self._monitor.look(final=True)

    def _only_helpers_are_left(self) -> bool:
        """After the command has exited 0, note its leftovers if none of them is the job."""
        monitor, checked = self._monitor, self._leftovers_checked
        now, stall = self._run.now(), monitor.supervision["stall"]
        if checked and now - checked < _SECONDS_BETWEEN_LEFTOVER_CHECKS and not stall:
            return False
        self._leftovers_checked = now
        left = Leftovers(monitor.job(), monitor.evidence, monitor.observer, now)
        if not checked:
            self._attempt.side_jobs = left.side_jobs()
        if monitor.analyzer.behind or self._attempt.exit_code:
            return False
        if left.are_only_helpers() or (stall and left.outlived_the_work(stall)):
            self._left_running = [f"{p.label()} (pid {p.pid})" for p in left.job]
            monitor.supervision["stall"] = None
        return bool(self._left_running)

    def _stop_was_abandoned(self) -> bool:
        """Whether a `stop` command died midway, and the job has had its time to save."""
        began = self._signals.stopping_since
        if began is None or time.monotonic() - began < self._job["stop_timeout"]:
            return False
        with suppress(OSError), shared(self._run.folder) as alone:
            return alone()
        return False

    def _must_intervene(self) -> bool:
        """Judge the live job and notify of a change. Return whether `on_unhealthy` ends it."""
        monitor = self._monitor
        stall = monitor.supervision["stall"]
        state = live_state(monitor.evidence, stall)
        degraded = state == "degraded"
        self._degraded_since = (self._degraded_since or time.monotonic()) if degraded else None
        if self._degraded_since and time.monotonic() - self._degraded_since < _SETTLING_SECONDS:
            return False
        if state != self._reported:
            if degraded:
                monitor.save_stacks()
            self._reported = state
            self._notifier.send(monitor.verdict())
        if state == "running" or self._policy["on_unhealthy"] == "keep":
            return False
        if not may_be_stopped(monitor.evidence, stall):
            return False
        monitor.supervision["intervention"] = {
            "state": state,
            "findings": _of_the_attempt(monitor.verdict()),
        }
        monitor.save()
        return True

    def _restart(self) -> bool:
        """Start the command again, if that is allowed and can help."""
        monitor, supervision = self._monitor, self._monitor.supervision
        if ended_by_us := bool(supervision["intervention"]):
            wanted = self._policy["on_unhealthy"] == "restart"
        else:
            wanted = self._restarts.limit > 0
        status = monitor.verdict(self._outcome())
        if not wanted or status["state"] != "failed":
            return False
        found = _of_the_attempt(status)
        errors = errors_in(found)
        if not errors:
            return False
        # A job that we stopped may exit 0 too, after it has saved.
        exited_0 = self._attempt.exit_code == 0 and (not ended_by_us or monitor.evidence.finished)
        supervision["gave_up"] = self._restarts.refusal(
            errors, monitor.evidence, supervision, exited_0
        )
        if supervision["gave_up"] or not self._wait(found, errors):
            return False
        number, cause = len(supervision["restarts"]) + 1, errors[0]["id"]
        try:
            self._run.reserve_outcome()
            self._run.append_to_log(
                f"{RESTART_LINE}{number} of {self._restarts.limit}, after {cause}"
            )
        except OSError as error:
            supervision["gave_up"] = f"the workspace cannot be written: {error.strerror}"
            return False
        monitor.open_log()
        self._read_to_the_end()
        monitor.begin_attempt(cause)
        monitor.save()
        self._attempt = self._start()
        return True

    def _wait(self, found: list[Finding], errors: list[Finding]) -> bool:
        """Wait for the backoff and for what the failure needs freed. Return False to give up."""
        monitor, place, delay = self._monitor, self._job["place"], self._restarts.delay()
        number = len(monitor.supervision["restarts"]) + 1

        def announce(when: str) -> None:
            note = finding(
                "restarted", f"restart {number} of {self._restarts.limit} follows {when}"
            )
            monitor.supervision["intervention"] = {"state": "queued", "findings": [*found, note]}
            monitor.save()

        told = bool(monitor.supervision["intervention"])
        announce(f"in {duration(delay)}")
        if not told:
            self._notifier.send(monitor.verdict())
        due = time.monotonic() + delay
        self._terminate()
        self._attempt.reap()
        self._run.release_reserve()  # so that the wait can be recorded on a full disk
        gpus = self._run.record["gpus"]
        wait_for_gpu_memory(
            place, lambda gpu: not gpus or gpu["index"] in gpus, self._say, self._signals.stopping
        )
        while not self._signals.stopping():
            if time.monotonic() >= due:
                if not (lacking := obstacle(self._run, place, errors) or self._master_link.held()):
                    return True
                if time.monotonic() > due + _MAX_WAIT:
                    reason = f"{lacking} was still not free after {duration(_MAX_WAIT)}"
                    monitor.supervision["gave_up"] = reason
                    return False
                announce(f"once {lacking} is free")
                self._sleep(_SECONDS_BETWEEN_TRIES)
            self._sleep(_POLL)
        return False

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._signals.stopping():
            time.sleep(_POLL)

    def _terminate(self) -> None:
        self._signals.must_terminate = False
        with suppress(HostError):
            terminate(self._run.job, self._job["stop_timeout"], self._say)

    def _say(self, text: str) -> None:
        self._monitor.show(text + "\n")

    def _outcome(self) -> Outcome:
        outcome: Outcome = {
            "state": exit_state(self._monitor.evidence, self._attempt.exit_code),
            "exit_code": self._attempt.exit_code,
            "ended": self._run.now(),
            "interrupted_by": self._signals.interrupted_by,
            "left_running": sorted(self._left_running),
        }
        # After our signal, the exit code is only that of the bash around the job, so drop it.
        if self._signals.stopping():
            outcome["state"], outcome["exit_code"] = "stopped", None
        elif self._monitor.supervision["intervention"]:
            outcome["state"], outcome["exit_code"] = "failed", None
        return outcome


def _of_the_attempt(status: RunStatus) -> list[Finding]:
    return [found for found in status["findings"] if not failure_of(found).whole_run]
