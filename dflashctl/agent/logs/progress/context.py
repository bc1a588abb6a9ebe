"""What earlier lines say about the next one: its table's header, its epoch, its rising number."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .names import is_evaluation
from .reading import REPORT, STEP_WITH_LOSS, SUMMARY, Reading, checksum

_UNIX_TIME = 10**9


@dataclass
class LineContext:
    """The part of a tracker that completes each reading. Its fields are stored in health.json."""

    columns: list[str] = field(default_factory=list)
    section: str = ""
    unnamed: list[int] = field(default_factory=list)  # the last such numbers beside a loss
    rising: int | None = None  # which of them is the step
    epoch: int | None = None
    epochs: int | None = None
    epoch_begins: bool = False  # a line has announced an epoch, and no step has come since
    printed_step: int = 0  # the last step as it stood in its line
    starts_over: bool = False  # that step has gone back with a new epoch
    first_epoch: int | None = None  # 0 or 1, if the log holds the start of its first epoch

    def complete(self, reading: Reading, strength: int) -> Reading:
        """Complete a reading, and keep what later ones will need. `strength` is the tracker's."""
        if reading.columns:
            self.columns = list(reading.columns)
        elif reading.section:
            self.section = reading.section
        elif reading.section == "":
            return self._in_section(reading)
        elif reading.announces_epoch:
            self.epoch, self.epochs, self.epoch_begins = reading.epoch, reading.epochs, True
        elif reading.unnamed and (strength < REPORT or self.rising is not None):
            step = self._rising_number(list(reading.unnamed))
            if step is not None:
                return replace(reading, step=step, strength=STEP_WITH_LOSS)
        if reading.strength == SUMMARY and strength <= SUMMARY:
            # With no other counter, the epoch is the step.
            source = self if reading.epoch is None else reading
            return replace(reading, step=source.epoch, total=source.epochs, epoch=None)
        return reading

    def note_first_step(self, reading: Reading) -> None:
        """Note whether the log holds the start of an epoch. An excerpt keeps its own numbers."""
        epoch = self.epoch if reading.epoch is None else reading.epoch
        if self.first_epoch is None and epoch is not None and reading.step in (0, 1):
            self.first_epoch = int(epoch == 1)

    def over_all_epochs(
        self, reading: Reading, step: int, total: int | None
    ) -> tuple[int, int | None]:
        """Return the step and the total, counted on through the epochs where that is possible."""
        if reading.strength == SUMMARY:
            return step, total
        if reading.epoch is not None:
            self.epoch_begins = self.epoch is not None and reading.epoch > self.epoch
            self.epoch, self.epochs = reading.epoch, reading.epochs
        self.starts_over = self.starts_over or (self.epoch_begins and step < self.printed_step)
        self.epoch_begins, self.printed_step = False, step
        in_epoch = self.starts_over and (reading.bar or reading.epoch is not None)
        if not (in_epoch and reading.total) or self.first_epoch is None or self.epoch is None:
            return step, total
        earlier = max(0, self.epoch - self.first_epoch) * reading.total
        return earlier + step, self.epochs and self.epochs * reading.total

    def _in_section(self, row: Reading) -> Reading:
        metrics = {self.section + name: value for name, value in row.metrics.items()}
        if is_evaluation(self.section):
            return Reading(shape=checksum(*metrics), metrics=metrics, evaluation=True)
        loss_name, bad = (name and self.section + name for name in (row.loss_name, row.bad))
        return replace(row, metrics=metrics, loss_name=loss_name, bad=bad)

    def _rising_number(self, numbers: list[int]) -> int | None:
        """Return the innermost number that has risen, as the 41 in `12 41 loss=2.5`."""
        before = self.unnamed if len(self.unnamed) == len(numbers) else numbers
        self.unnamed = numbers
        for index, (old, new) in enumerate(zip(before, numbers)):
            if old < new < _UNIX_TIME:
                self.rising = max(index, self.rising or 0)
        return None if self.rising is None or self.rising >= len(numbers) else numbers[self.rising]
