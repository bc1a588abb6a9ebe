"""The supervisor: start the job, act on verdicts, restart it if allowed, and record its end."""

from __future__ import annotations

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ..common.errors import HostError
from ..common.messages import Finding, RunStatus, State
from ..common.secrets import learn
from ..common.text import duration
from ..health.verdict import live_state, may_be_a_shutdown, may_be_stopped
from ..logs.failures import errors_in, failure_of, finding
from ..logs.reader import RESTART_LINE
from ..store import unfinished
from ..store.claims import claim_gpus
from ..store.runs import Outcome, Run
from ..store.workspace import Workspace
from ..system.locks import shared
from ..system.terminate import terminate
from . import handoff
from .attempt import Attempt, EnvFile
from .ending import Ending
from .group_watch import GroupWatch
from .leftovers import Leftovers
from .master_link import MasterLink
from .monitor import Monitor
from .notify import Notifier
from .restarts import Restarts, obstacle
from .signals import ON_PURPOSE, Signals, Witness
from .stopping import wait_for_gpu_memory

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.1
# Wait this long before acting: more threads may die, or the job may end by itself.
_SETTLING_SECONDS = 2.0
_SECONDS_BETWEEN_TRIES = 2.0
_SECONDS_BETWEEN_LEFTOVER_CHECKS = 0.5
_MAX_WAIT = 30 * 60.0


def main(archive: Path, run_id: str) -> None:
    signals = Signals()
    with handoff.connect(run_id) as channel:
        job: handoff.Job = channel.receive()
        learn(job["secrets"])
        run = Run.load(Workspace.of_agent(archive), run_id)
        assert run, "launch saves the record before it hands over the job"
        claim_gpus(run.gpu_ids, picked=bool(run.spec.get("need_gpus")))
        notifier, witness, monitor = Notifier(run, job), Witness(), Monitor(run, job)
        # Become a subreaper, so that orphaned processes of the job become our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        supervisor = Supervisor(run, job, monitor, notifier, Ending(run, monitor, signals, witness))
        with suppress(OSError):
            channel.send("started")
    supervisor.supervise()


class Supervisor:
    def __init__(
        self, run: Run, job: handoff.Job, monitor: Monitor, notifier: Notifier, ending: Ending
    ) -> None:
        self._run, self._job, self._monitor, self._notifier = run, job, monitor, notifier
        self._ending, self._signals = ending, ending.signals
        self._policy = job["policy"]
        self._group = GroupWatch(run, job, monitor)
        self._env_file = EnvFile(job)
        self._end_announced = False
        self._restarts = Restarts(self._policy["restarts"])
        self._reported: State = "running"
        self._degraded_since: float | None = None
        self._attempt = self._start()

    def supervise(self) -> None:
        with suppress(OSError):
            os.set_blocking(1, False)  # a pane that nobody reads must not block the supervisor
        if self._run.record.get("resumes"):
            self._notifier.send(self._monitor.verdict())
        self._follow()
        while self._restart():
            self._follow()
        outcome = self._record_the_end()
        if not self._left_running or self._signals.stopping():
            self._terminate()  # end any workers that a failed command left on the GPUs
        self._group.leave(self._monitor.verdict(outcome)["state"], self._signals.stopping)
        self._monitor.save_all_curves()
        if outcome.get("shutdown"):
            self._notifier.finish()

    def _record_the_end(self) -> Outcome:
        outcome = self._outcome()
        with suppress(OSError):
            self._run.release_reserve()
            self._monitor.save()
            self._monitor.save_hook_curves()
            self._run.save_outcome(outcome)
        if not may_be_a_shutdown(outcome):
            unfinished.discard(self._run.workspace, self._run.id)
        if not self._end_announced:
            self._end_announced = True
            self._notifier.send(self._monitor.verdict(outcome))
        return outcome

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
            if signals.cause() not in (None, "stop"):
                self._obey_the_signal()
            elif self._stop_was_abandoned():
                self._terminate()
            monitor.look()
            self._ending.look()
            self._master_link.keep()
            if not signals.stopping():
                monitor.check_for_a_stall()
                if monitor.has_a_new_warning():
                    self._notifier.send(monitor.verdict())
                if attempt.command_code == 0 and self._only_helpers_are_left():
                    break
                if self._must_intervene():
                    self._terminate()
                    attempt.reap()
                    break
            time.sleep(0 if monitor.analyzer.behind else _POLL)
        self._ending.job_ended_first = not signals.stopping()
        if attempt.exit_code or monitor.supervision["intervention"]:
            monitor.check_the_gpus(signals.stopping)
        self._read_to_the_end()

    def _obey_the_signal(self) -> None:
        """Stop the job. An end that nobody asked for is recorded as soon as the job lingers."""
        if self._signals.cause() in ON_PURPOSE:
            unfinished.discard(self._run.workspace, self._run.id)
            self._terminate()
            return

        def lingering(text: str) -> None:
            self._say(text)
            self._monitor.look()
            self._record_the_end()

        self._monitor.look()
        with suppress(HostError):
            signalled = self._ending.job_was_signalled()
            terminate(self._run.job, self._job["stop_timeout"], lingering, signalled)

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
        if gone := self._group.waits_in_vain():
            self._intervene("stalled", [*_of_the_attempt(monitor.verdict()), gone])
            return True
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
        self._intervene(state, _of_the_attempt(monitor.verdict()))
        return True

    def _intervene(
        self, state: Literal["degraded", "stalled", "queued"], found: list[Finding]
    ) -> None:
        self._monitor.supervision["intervention"] = {"state": state, "findings": found}
        self._monitor.save()

    def _restart(self) -> bool:
        """Start the command again, if that is allowed and can help."""
        monitor, supervision = self._monitor, self._monitor.supervision
        if ended_by_us := bool(supervision["intervention"]):
            wanted = self._policy["on_unhealthy"] == "restart"
        else:
            wanted = self._restarts.limit > 0
        status = monitor.verdict(self._outcome())
        if not wanted or status["state"] != "failed" or self._signals.stopping():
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
        self._env_file.read_again()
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
            self._intervene("queued", [*found, note])

        self._ending.job_ended_first = False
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
            if gone := self._group.member_gone():
                monitor.supervision["gave_up"] = gone["message"]
                self._intervene("stalled", [*found, gone])
                return False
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
        with suppress(HostError):
            terminate(self._run.job, self._job["stop_timeout"], self._say)

    def _say(self, text: str) -> None:
        self._monitor.show(text + "\n")

    def _outcome(self) -> Outcome:
        return self._ending.outcome(self._attempt.exit_code, self._left_running)


def _of_the_attempt(status: RunStatus) -> list[Finding]:
    return [found for found in status["findings"] if not failure_of(found).whole_run]
