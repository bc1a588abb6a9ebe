"""A run's progress over time: where it stands, how fast it moves, and how long it pauses."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import cast

from ...common.messages import Metrics, Progress
from .pace import Pace
from .parser import Reading

# A bar redraws one NaN many times, and each rank may print it. Past the first few, a NaN that
# comes with no step of its own counts only this long after the last.
_BAD_LOSSES_AT_ONCE = 2
_SECONDS_BETWEEN_BAD_LOSSES = 20.0


def no_progress() -> Progress:
    return cast(Progress, dict.fromkeys(Progress.__annotations__))


@dataclass
class ProgressTracker(Pace):
    """A run's progress so far. Its fields are stored in health.json, with Unix times or None."""

    progress: Progress = field(default_factory=no_progress)
    metrics: Metrics = field(default_factory=dict)
    last_output: float | None = None
    # A count of progress: 2 for a line, and 1 for a bar, which is redrawn as its job dies.
    headway: int = 0
    step: int | None = None  # in this attempt, whereas `progress` outlasts a restart
    laps: int = 0  # how often the step count started over, as in each epoch
    counts_in_lines: bool = False
    aside: str = ""
    bad_losses: int = 0  # NaN or infinite losses in a row
    first_bad_line: int | None = None
    last_bad_loss: float | None = None

    @property
    def finished(self) -> bool:
        total = self.progress["total_steps"]
        return bool(total and self.step is not None and self.step >= total)

    def after_restart(self) -> ProgressTracker:
        return ProgressTracker(
            progress={**self.progress, "steps_per_s": None, "eta_seconds": None},
            first_progress=self.first_progress,
            last_output=self.last_output,
            longest_pause=self.longest_pause,
        )

    def note(self, reading: Reading, now: float | None, line: int | None = None) -> None:
        if self._is_side_bar(reading):
            reading = {"aside": f"{reading['step']}/{reading.get('total_steps')}"}
        if "aside" in reading:
            # Keep only a checksum, since this is stored and the line may hold a secret.
            aside = f"{zlib.crc32(reading['aside'].encode(errors='replace')):x}"
            if aside != self.aside:
                self.aside = aside
                self.move(now)
            return
        step, bar = reading.get("step"), reading.get("bar", False)
        advanced = step is None or (step != self.step and not (bar and step == 0))
        if "loss" in reading:
            # Short epochs may print the same batch number each time.
            advanced |= not bar and reading["loss"] not in (None, self.progress["loss"])
            new = advanced and not ((bar or step is None) and self._repeats_a_bad_loss(now))
            self._note_loss(reading["loss"], new, line, now)
        if step is not None and not (bar and self.counts_in_lines):
            self._note_step(step, reading, now)
        elif step is not None:
            advanced, self.aside = f"{step}" != self.aside, f"{step}"
        if "tokens_per_s" in reading:
            self.progress["tokens_per_s"] = reading["tokens_per_s"]
        if advanced:
            self.headway += 1 if bar else 2
            self.arrive(now)

    def _is_side_bar(self, reading: Reading) -> bool:
        """Whether this is a secondary bar with no loss, such as an unlabelled evaluation."""
        if not reading.get("bar") or "loss" in reading:
            return False
        total, known = reading.get("total_steps", 0), self.progress["total_steps"] or 0
        if self.counts_in_lines:
            return True
        if self.progress["loss"] is None or "epoch" in reading:
            return total < known and not self.finished
        return total < known or (0 < known < total and not self.finished)

    def _repeats_a_bad_loss(self, now: float | None) -> bool:
        if now is None or self.last_bad_loss is None or self.bad_losses < _BAD_LOSSES_AT_ONCE:
            return False
        return now - self.last_bad_loss < _SECONDS_BETWEEN_BAD_LOSSES

    def _note_loss(
        self, loss: float | None, new: bool, line: int | None, now: float | None
    ) -> None:
        self.progress["loss"] = loss
        if loss is not None:
            self.bad_losses, self.first_bad_line = 0, None
        elif new:
            self.bad_losses, self.last_bad_loss = self.bad_losses + 1, now
            self.first_bad_line = self.first_bad_line or line

    def _note_step(self, step: int, reading: Reading, now: float | None) -> None:
        progress = self.progress
        if not reading.get("bar") and not self.counts_in_lines and "loss" in reading:
            self.counts_in_lines, self.marks = True, []
            if self.step is not None:  # the steps so far came from a bar that may not be training
                self.arrivals, self.gaps, self.longest_pause = 0, [], 0.0
        elif self.step is not None and step < self.step / 2:
            self.laps += 1
            self.marks = []
        self.step = progress["step"] = step
        total = reading.get("total_steps", progress["total_steps"])
        progress["total_steps"] = total if total and total >= step else None
        rate = self.measure(step, now) or reading.get("steps_per_s") or progress["steps_per_s"]
        progress["steps_per_s"] = rate
        progress["eta_seconds"] = (
            (total - step) / rate if rate and total and total >= step else None
        )
