"""What one line of a log says about a job's progress."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field

from ...common.messages import Metrics

# How strongly a line claims to hold the training step and loss. A log's strongest lines win.
SUMMARY = 1  # a loss with only an epoch, or with no counter at all
COUNTER = 2  # a step or a progress bar with no loss
REPORT = 3  # a step with a training loss and an evaluation's loss
BAR_WITH_LOSS = 4
STEP_WITH_PART = 5  # a step with only parts of a loss, or with a word such as `cost`
STEP_WITH_LOSS = 6


@dataclass
class Reading:
    strength: int = 0  # 0 for a line that is not about training steps
    shape: int = 0  # a checksum of the line's words, which stays when its numbers change
    step: int | None = None
    total: int | None = None
    counter: str = ""  # the step's name in the line
    epoch: int | None = None
    epochs: int | None = None
    loss_name: str = ""  # empty if the line has no training loss
    loss: float | None = None
    doubtful: bool = False  # the loss is a whole number, as in a sum in prose
    bad: str = ""  # the name of a NaN or infinite value that shows divergence
    tokens_per_s: float | None = None
    steps_per_s: float | None = None
    metrics: Metrics = field(default_factory=dict)
    by_pattern: bool = False  # read by the `progress_pattern` setting
    bar: bool = False
    labelled: bool = False  # a bar whose label says that it counts training
    evaluation: bool = False
    activity: float | None = None  # a counter of other work, such as evaluated batches
    unnamed: tuple[int, ...] = ()  # whole numbers, of which one that rises is the step
    columns: tuple[str, ...] = ()  # the names in a table's header
    cells: tuple[str, ...] = ()  # the values in a row under such a header
    section: str | None = None  # in a table of names and values: a heading, or "" for a row

    @property
    def has_own_step(self) -> bool:
        """Whether the line states a step, other than an epoch that stands in for one."""
        return self.step is not None and self.strength != SUMMARY

    @property
    def announces_epoch(self) -> bool:
        """Whether the line names an epoch and measures nothing, like `Epoch 2/10`."""
        return self.epoch is not None and not (self.strength or self.metrics or self.bar)


def checksum(*parts: object) -> int:
    """Return a number to store in place of a log's text, which may hold a secret."""
    return zlib.crc32(ascii(parts).encode())
