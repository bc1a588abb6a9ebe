"""A run's progress over time: where it stands, how fast it moves, and how long it pauses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

from ...common.messages import Metrics, Progress
from .context import LineContext
from .names import has_room_for, is_evaluation
from .pace import Pace
from .reading import BAR_WITH_LOSS, COUNTER, REPORT, SUMMARY, Reading, checksum
from .recent import Recent, is_new, rises

# A bar redraws one NaN many times, and each rank may print it. Past the first few, a NaN that
# comes with no step of its own counts only this long after the last.
_BAD_LOSSES_AT_ONCE = 2
_SECONDS_BETWEEN_BAD_LOSSES = 20.0
_MAX_RANKS = 32  # so many ranks may repeat their last line without it counting as progress


def no_progress() -> Progress:
    return cast(Progress, dict.fromkeys(Progress.__annotations__))


@dataclass
class ProgressTracker(LineContext, Pace):
    """The log's progress. Its fields are stored in health.json, with times of the run's clock."""

    progress: Progress = field(default_factory=no_progress)
    metrics: Metrics = field(default_factory=dict)
    last_output: float | None = None
    # A count of progress: 2 for a line, and 1 for a bar, which is redrawn as its job dies.
    headway: int = 0
    step: int | None = None  # in this attempt, whereas `progress` outlasts a restart
    laps: int = 0  # how often the step count started over, as in each epoch
    counts_in_lines: bool = False  # lines with a step and a loss give the step, and no bar does
    bad_losses: int = 0  # NaN or infinite losses in a row
    first_bad_line: int | None = None
    last_bad_loss: float | None = None
    bad_name: str = ""  # the metric that is NaN or infinite

    # The kind of line that gives the step and the loss. See `Reading` for the terms.
    strength: int = 0
    shape: int = 0
    counter: int = 0  # a checksum of the step's name
    loss_strength: int = 0
    loss_name: str = ""
    counts_in_bar: bool = False
    bar_total: int | None = None  # as the training bar states it
    other_bar: list[int] = field(default_factory=list)  # the count and total of a bar beside it
    recent: Recent = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Infer the kind of line for a snapshot that does not state it."""
        if self.counts_in_lines and not self.strength:
            self.strength = self.loss_strength = REPORT
        elif self.step is not None and not self.strength:
            self.strength, self.counts_in_bar = COUNTER, True
            self.bar_total = self.progress["total_steps"]
            self.loss_strength = 0 if self.progress["loss"] is None else SUMMARY

    @property
    def finished(self) -> bool:
        total = self.progress["total_steps"]
        return bool(total and self.step is not None and self.step >= total)

    def after_restart(self) -> ProgressTracker:
        return ProgressTracker(
            progress={**self.progress, "steps_per_s": None, "eta_seconds": None},
            metrics=dict(self.metrics),
            first_progress=self.first_progress,
            last_output=self.last_output,
            longest_pause=self.longest_pause,
            first_epoch=self.first_epoch,
            starts_over=self.starts_over,
        )

    def is_next(self, reading: Reading) -> bool:
        """Whether a reading is a later step, in the same words as the last one."""
        same = reading.shape == self.shape and reading.strength == self.strength
        later = None not in (reading.step, self.step) and (reading.step or 0) > (self.step or 0)
        return same and later and not reading.bad

    def note(self, reading: Reading, now: float | None, line: int | None = None) -> Reading:
        """Take in a reading. Return it without the step or loss, if they are not the job's own."""
        reading = self.complete(reading, self.strength)
        if reading.step is not None and not self._takes_step(reading):
            reading = self._set_aside(reading)
        elif reading.step is None and reading.strength:
            self._follow_other_bar(now)
        if reading.loss_name and reading.step is None and reading.strength < self.loss_strength:
            reading = self._set_aside(reading)
        if reading.step is not None:
            self._note_step(reading, reading.step, now)
        self._note_values(reading, now, line)
        if reading.step is not None or reading.loss_name:
            self.progress["source"] = "pattern" if reading.by_pattern else "log"
            if self._advances(reading):
                self.headway += 1 if reading.bar else 2
                self.arrive(now)
        elif self._shows_life(reading):
            self.move(now)
        return reading

    def _takes_step(self, reading: Reading) -> bool:
        """Whether a reading's step is the training step."""
        if self.step is None or reading.by_pattern:
            return True
        step, total = reading.step or 0, self.progress["total_steps"]
        if reading.bar:
            return self._is_training_bar(reading)
        same_counter = checksum(reading.counter) == self.counter
        if self.finished and reading.total not in (None, total) and not reading.evaluation:
            return True  # the next phase
        if self.counts_in_bar and self.loss_strength and reading.strength == COUNTER:
            return self.finished  # the bar and its losses go together
        if reading.strength < self.strength:
            if same_counter and reading.loss_name and reading.loss_name == self.loss_name:
                return True  # the usual line, which now holds an evaluation's loss too
            goes_on = same_counter and step > self.step and reading.total in (None, total)
            return goes_on and not reading.loss_name
        if reading.shape == self.shape or reading.total or not self.shape:
            return True
        # A line in other words may be a sample of text. If it looks like one, it must recur.
        goes_back = step < self.step and bool(self.loss_strength)
        return not (goes_back or reading.doubtful) or rises(self.recent, reading.shape, step)

    def _is_training_bar(self, reading: Reading) -> bool:
        total, known = reading.total or 0, self.bar_total or 0
        if reading.step == 0 and self.step and reading.epoch == self.epoch is not None:
            return False  # Lightning empties its bar before it names the next epoch
        if reading.strength > self.strength:
            return True
        if total == known and (self.counts_in_bar or (known and not self.counts_in_lines)):
            return True
        if reading.strength == self.strength == BAR_WITH_LOSS:
            # Keras draws an evaluation like an epoch, but announces no epoch before it.
            return reading.labelled or self.epoch_begins or self.epoch is None
        if self.finished and reading.labelled and total != self.progress["total_steps"]:
            # The next phase, unless it is the bar of the epochs around the training's bar.
            return reading.strength > COUNTER or (total > known and reading.epoch is None)
        if self.strength > COUNTER:
            return False
        if self.loss_strength and reading.epoch is None:
            return self.counts_in_bar and not known
        return total > known or self.finished

    def _set_aside(self, reading: Reading) -> Reading:
        """Turn a reading that is not the training's into a sign of life."""
        if reading.bar and reading.step is not None:
            self.other_bar = [reading.step, reading.total or 0]
        metrics = {name: x for name, x in reading.metrics.items() if name != self.loss_name}
        if reading.strength == self.strength == BAR_WITH_LOSS and not reading.labelled:
            # An evaluation by Keras, which names its values as in training.
            metrics = {f"val_{name.removeprefix('val_')}": x for name, x in reading.metrics.items()}
        return Reading(
            shape=reading.shape,
            total=reading.total,
            metrics=metrics,
            activity=reading.step,
            loss=reading.loss,
            evaluation=reading.evaluation,
        )

    def _follow_other_bar(self, now: float | None) -> None:
        """Take a bar that began after the last step as the next phase, since a loss has come."""
        if self.finished and self.other_bar and self.other_bar[0] < self.other_bar[1]:
            step, total = self.other_bar
            self._note_step(Reading(COUNTER, total=total, bar=True), step, now)

    def _note_step(self, reading: Reading, step: int, now: float | None) -> None:
        next_phase = self.finished and reading.total not in (None, self.progress["total_steps"])
        next_phase = next_phase and reading.total != self.bar_total
        if reading.strength >= self.strength or next_phase:
            self._follow(reading, next_phase)
        total = reading.total
        if reading.bar:
            self.bar_total, self.other_bar = total, []
        elif total is None:
            weaker = reading.strength < self.strength or reading.by_pattern
            total = self.progress["total_steps"] if weaker else self.bar_total
            total = None if self.finished and step < (self.step or 0) else total
        step, total = self.over_all_epochs(reading, step, total)
        if self.step is not None and step < self.step / 2:
            self.laps, self.marks = self.laps + 1, []
        progress = self.progress
        self.step = progress["step"] = step
        progress["total_steps"] = total = total if total and total >= step else None
        rate = self.measure(step, now) or reading.steps_per_s or progress["steps_per_s"]
        progress["steps_per_s"] = rate
        progress["eta_seconds"] = (total - step) / rate if rate and total else None

    def _follow(self, reading: Reading, next_phase: bool) -> None:
        """Take the steps from this kind of line from now on."""
        in_lines = not reading.bar and reading.strength >= REPORT
        if in_lines and not self.counts_in_lines:
            self.marks = []
            if self.step is not None:  # the steps so far came from a bar that may not be training
                self.arrivals, self.gaps, self.longest_pause = 0, [], 0.0
                self.step, self.bar_total = None, None if self.finished else self.bar_total
        if next_phase:
            self.loss_strength = min(self.loss_strength, SUMMARY)
        if reading.strength > self.strength:
            self.note_first_step(reading)
        self.strength, self.counts_in_lines = reading.strength, in_lines
        self.counts_in_bar = reading.bar
        self.shape, self.counter = reading.shape, checksum(reading.counter)

    def _note_values(self, reading: Reading, now: float | None, line: int | None) -> None:
        begun = self.strength or self.loss_strength or reading.strength
        if begun or reading.evaluation or reading.section is not None:
            for name, value in reading.metrics.items():
                if has_room_for(name, self.metrics):
                    self.metrics[name] = value
            if reading.tokens_per_s is not None:
                self.progress["tokens_per_s"] = reading.tokens_per_s
        if reading.loss_name:
            self.progress["loss"], self.loss_name = reading.loss, reading.loss_name
            self.loss_strength = max(self.loss_strength, reading.strength)
        if reading.bar and reading.step == 0:
            return  # an epoch's bar still shows an earlier loss, or NaN for none
        if reading.bad and begun:
            self._note_bad_value(reading, now, line)
        elif reading.loss_name or reading.metrics.get(self.bad_name) is not None:
            self.bad_losses, self.first_bad_line = 0, None
            self.recent.pop("bad", None)

    def _note_bad_value(self, reading: Reading, now: float | None, line: int | None) -> None:
        """Count a NaN once for each step, unless a bar may be redrawing an old one."""
        place = checksum(self.step, self.epoch, reading.metrics.get("epoch"))
        new = is_new(self.recent, "bad", place)
        soon = now is not None and now - (self.last_bad_loss or 0) < _SECONDS_BETWEEN_BAD_LOSSES
        waits = soon and self.bad_losses >= _BAD_LOSSES_AT_ONCE
        if reading.bar and (waits or not new):
            return
        if new or not (reading.has_own_step or waits):
            self.bad_losses, self.last_bad_loss = self.bad_losses + 1, now
            self.first_bad_line, self.bad_name = self.first_bad_line or line, reading.bad

    def _advances(self, reading: Reading) -> bool:
        """Whether a training line is new. Short epochs may print the same step each time."""
        if reading.bar and reading.step == 0:
            return False
        stepped = reading.step is not None and is_new(
            self.recent, "step", checksum(self.step, self.epoch)
        )
        if reading.bar or not reading.loss_name:
            return stepped
        state = checksum(self.step, reading.loss, self.epoch, reading.metrics.get("epoch"))
        depth = _MAX_RANKS if reading.has_own_step else 4
        return is_new(self.recent, "loss", state, depth) or stepped

    def _shows_life(self, reading: Reading) -> bool:
        """Whether a counter of other work has moved, or an evaluation has a new result."""
        key = checksum(reading.shape, reading.total)
        moved = reading.activity is not None and rises(self.recent, key, reading.activity)
        results = [
            value
            for name, value in reading.metrics.items()
            if reading.evaluation and is_evaluation(name) and not _measures_time(name)
        ]
        if results or reading.loss is not None:
            return is_new(self.recent, key + 1, checksum(results, reading.loss)) or moved
        return moved


def _measures_time(name: str) -> bool:
    return any(word in name.lower() for word in ("time", "elapsed", "wait", "sec", "mem"))
