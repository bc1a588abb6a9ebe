"""After a command has exited 0, tell a job in the background from helpers that were left behind.

`python train.py &` must be followed to its end. `eval $(ssh-agent); python train.py` is over.
"""

from __future__ import annotations

import os

from ..health.evidence import LAG, Evidence
from ..health.stalls import Stall
from ..system.processes import Process, with_descendants
from .observer import Observer
from .receiver import POLL_DELAY, Sender

_MAX_QUIET = 30.0
_SHELLS = ("bash", "sh", "dash", "zsh")


class Leftovers:
    """The processes that remain of a job, at the time `now` of the run's clock."""

    def __init__(self, job: set[Process], evidence: Evidence, observer: Observer, now: float):
        self.job, self._evidence, self._observer, self._now = job, evidence, observer, now
        pids = {process.pid for process in job}
        self._roots = [process for process in job if process.parent not in pids]
        self._has_python = any(process.is_python for process in job)

    def are_only_helpers(self) -> bool:
        """Whether the job's work is over, and nothing that remains is a later stage of it."""
        evidence = self._evidence
        if evidence.last_progress is None:
            return bool(self._observer.ended) and all(map(_is_daemon, self.job))
        gaps = [] if evidence.finished or evidence.seen.counter else evidence.tracker.gaps
        quiet = self._now - evidence.last_progress > min(_MAX_QUIET, max([LAG, *gaps]) * 2)
        older = all(_is_daemon(root) or self._is_older_than_the_work(root) for root in self._roots)
        starting = any(sender.activity for sender in self._observer.receiver.senders)
        return quiet and older and not starting and self._trainer_has_ended()

    def outlived_the_work(self, stall: Stall) -> bool:
        """Whether a stall is only theirs, because the training has ended well."""
        if self._evidence.last_progress is None:
            older = all(map(self._is_older_than_the_work, self._roots))
            return stall["certain"] and older and not self._has_python
        if self._evidence.finished or self._evidence.seen.counter:
            return self._trainer_has_ended()
        return bool(self._ended_trainer())

    def side_jobs(self) -> set[int]:
        """Return the pids whose exit codes do not count, if the work is already over."""
        if self._evidence.last_progress is not None and not self._trainer_has_ended():
            return set()
        return {
            root.pid
            for root in self._roots
            if self._is_older_than_the_work(root)
            if not any(one.is_python for one in with_descendants([root], list(self.job)))
        }

    def _trainer_has_ended(self) -> bool:
        if self._evidence.seen.counter:
            return not any(sender.stepped for sender in self._observer.receiver.senders)
        # Only the log shows the steps, and any process that writes to it may be their author.
        finished = self._evidence.finished
        if self._ended_trainer():
            return finished or not self._has_python
        return not self._has_python and (finished or all(map(_is_daemon, self.job)))

    def _ended_trainer(self) -> Sender | None:
        """Return the last Python to end that was running at the job's last step, if it has one."""
        last = self._evidence.last_progress
        ended = reversed(self._observer.ended)
        return next((one for one in ended if not last or one.ran_at(last)), None)

    def _is_older_than_the_work(self, process: Process) -> bool:
        trainer = self._ended_trainer()
        if trainer and trainer.process and process.started <= trainer.process.started:
            return True
        last = self._evidence.last_progress
        return last is not None and self._now - process.age() < last - POLL_DELAY


def _is_daemon(process: Process) -> bool:
    """Whether it has detached from the job's output, as ssh-agent does, and runs no script."""
    # A process that guards its memory, as ssh-agent does, hides its descriptors from its user.
    silent = all(process.descriptor(number) in (os.devnull, "") for number in (1, 2))
    return silent and not process.is_python and process.name not in _SHELLS
