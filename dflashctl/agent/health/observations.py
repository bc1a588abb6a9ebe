"""What the hook has observed in one attempt of a run. It is stored in supervision.json."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from ..common.messages import Metrics
from ..hook.facts import Counter
from ..logs.error_events import ErrorEvent
from ..logs.progress.pace import Pace

# What a death means for the run, by the process that it happened in:
# - "job": the process trains, or is the job's only Python. The death counts, printed or not.
# - "unclear": one of several, which may be the one that prints the steps. It counts if printed.
# - "helper": another process trains, and may well expect the failure. It counts only as text.
# - "survived": the process has ended, and the death cost the training nothing. It is a warning.
Role = Literal["job", "unclear", "helper", "survived"]


class Death(TypedDict):
    """An exception that nothing caught, in a thread or at the end of a process."""

    event: ErrorEvent  # as the log reader would describe its traceback
    steps_before: int  # `Observations.steps_seen` at that time
    role: Role


@dataclass
class Observations(Pace):
    step: int | None = None
    total: int | None = None
    counter: Counter | None = None  # who counted `step`; None until this attempt has stepped
    steps_seen: int = 0  # how often any counter of any process has moved
    steps_per_s: float | None = None
    done: bool = False  # a framework's training loop has ended
    trainer_ended: bool = False  # the Python that made the last step, hooked or printed, has exited
    metrics: Metrics = field(default_factory=dict)
    loss_name: str | None = None
    bad_losses: int = 0  # NaN or infinite training losses in a row
    deaths: list[Death] = field(default_factory=list)
    # The serial numbers of tracebacks in the log that claim a dead thread, though none died.
    refuted: list[int] = field(default_factory=list)
    checked_serial: int = 0  # the last such traceback that was compared with the deaths
    # The pids that have stepped, each with its framework if that is not set to save on SIGTERM.
    trainers: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Observations:
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    @property
    def finished(self) -> bool:
        return self.done or bool(self.counter and self.total and (self.step or 0) >= self.total)

    def yield_to_the_log(self, printed_metrics: Container[str]) -> None:
        """Keep the last step and metrics only where the log has none: the job is past them."""
        self.done, self.counter, self.trainer_ended = self.finished, None, False
        self.arrivals, self.gaps, self.moved, self.last_progress = 0, [], None, None
        self.metrics = {name: x for name, x in self.metrics.items() if name not in printed_metrics}

    def after_restart(self) -> Observations:
        return Observations(
            first_progress=self.first_progress,
            longest_pause=self.longest_pause,
            step=self.step,
            total=self.total,
            metrics=self.metrics,
            loss_name=self.loss_name,
        )
