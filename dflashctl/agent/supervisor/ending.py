"""Decide how a run has ended: by itself, on purpose, or by something that nobody asked for."""

from __future__ import annotations

import math
import signal
import time

from ..health.findings import explain_failure
from ..health.verdict import exit_state
from ..store.runs import Outcome, Run
from ..system.systemd import has_systemd, shutting_down
from .monitor import Monitor
from .receiver import POLL_DELAY
from .signals import ON_PURPOSE, TOGETHER, Signals, Witness

# systemd stops a whole scope when one process in it was killed for memory. A SIGTERM this soon
# after such a kill is its consequence.
_AFTER_AN_OOM_KILL = 10.0


class Ending:
    def __init__(self, run: Run, monitor: Monitor, signals: Signals, witness: Witness) -> None:
        self._run, self._monitor, self._witness = run, monitor, witness
        self.signals = signals
        self.job_ended_first = False  # no signal had reached the supervisor by then
        self._oom_kills, self._oom_killed_at = 0, -math.inf

    def look(self) -> None:
        """Note the times of what may come together with a signal."""
        self._witness.died_at()
        if (kills := self._monitor.supervision["oom_kills"]) > self._oom_kills:
            self._oom_killed_at = time.monotonic()
        self._oom_kills = kills

    def job_was_signalled(self) -> bool:
        """Whether whatever has signalled the supervisor has sent the job SIGTERM too."""
        since, observer = self.signals.began - 2 * TOGETHER, self._monitor.observer
        offset = self._run.now() - time.monotonic()
        senders = [*observer.receiver.senders, *observer.ended]
        times = [sender.sigterm_at - offset for sender in senders if sender.sigterm_at]
        return any(at and at > since for at in (self._witness.died_at(), *times))

    def outcome(self, exit_code: int | None, left_running: list[str]) -> Outcome:
        monitor, cause = self._monitor, self.signals.cause()
        outcome: Outcome = {
            "state": exit_state(monitor.evidence, exit_code),
            "exit_code": exit_code,
            "ended": self._run.now(),
            "interrupted_by": None,
            "left_running": sorted(left_running),
        }
        # After a signal, the exit code is only that of the bash around the job, so it is dropped.
        if cause in ON_PURPOSE:
            named = None if cause == "stop" else cause
            return {**outcome, "state": "stopped", "exit_code": None, "interrupted_by": named}
        cut_short = bool(cause) and not self.job_ended_first
        if cut_short:
            monitor.look(final=True)
        self.look()
        if cause and self._oom_killed_at > self.signals.began - _AFTER_AN_OOM_KILL:
            if cut_short:
                self._blame_the_oom_kill()
            cause, cut_short = None, False
        if cut_short or monitor.supervision["intervention"]:
            outcome["state"], outcome["exit_code"] = "failed", None
        if cut_short or (outcome["state"] == "succeeded" and self._obeyed_a_sigterm()):
            outcome["state"], outcome["interrupted_by"] = "failed", "SIGTERM"
        if outcome["state"] == "failed" and (has_systemd() or not cause):
            outcome["shutdown"] = cause == "shutdown" or shutting_down()
        return outcome

    def _blame_the_oom_kill(self) -> None:
        supervision = self._monitor.supervision
        found = explain_failure([], 128 + signal.SIGKILL, supervision)
        supervision["intervention"] = {"state": "degraded", "findings": found}

    def _obeyed_a_sigterm(self) -> bool:
        """Whether the training exited 0 only because it was told to, as Lightning does."""
        evidence, ended = self._monitor.evidence, self._monitor.observer.ended
        last = evidence.last_progress
        trainers = [sender for sender in ended if sender.stepped]
        # If the steps were only printed, any Python that was there before the last one may train.
        trainers = trainers or [s for s in ended if not last or s.connected_at < last - POLL_DELAY]
        trainers = [sender for sender in trainers if not last or sender.ran_at(last)]
        # A script may end a helper as it exits, so each of them has to have had the signal.
        if not trainers or not all(s.sigterm_at for s in trainers) or evidence.finished:
            return False
        # With no total to go by, a script that went on to another stage has done its work.
        return bool(evidence.progress["total_steps"]) or ended[-1] in trainers
