"""The lowest and the highest value of each metric, from every line of a log.

Curves and verdicts skip lines to bound their work, so they may miss the one line that ranks a run.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ...common.secrets import KNOWN
from ..reader import RESTART_LINE, LogReader
from .reading import Reading
from .scanner import ProgressScanner
from .tracker import ProgressTracker

# Each metric's lowest and highest finite value. The list is empty if it has had none.
Extremes = dict[str, list[float]]


def widen(extremes: Extremes, name: str, value: float | None) -> None:
    known = extremes.setdefault(name, [])
    if value is not None:
        known[:] = (min(known[0], value), max(known[1], value)) if known else (value, value)


class ExtremesReader:
    def __init__(
        self,
        locate: Callable[[], Path],
        pattern: str | None,
        snapshot: dict[str, Any] | None = None,
        secrets: Sequence[str] = KNOWN,
    ) -> None:
        state = snapshot or {"offset": 0, "mark": None, "restarted": False, "extremes": {}}
        known = {f.name: state[f.name] for f in fields(ProgressTracker) if f.name in state}
        self.extremes: Extremes = state["extremes"]
        self.reader = LogReader(locate, state["offset"], state.get("mark"))
        self.tracker = ProgressTracker(**known)
        self._scanner = ProgressScanner(pattern, secrets)
        self._restarted: bool = state["restarted"]

    def catch_up(self, final: bool = False, cpu_seconds: float = math.inf) -> bool:
        """Read on until the budget is spent. Return whether the end of the log was reached."""
        deadline = time.process_time() + cpu_seconds
        for text in self.reader.read(final):
            for index, part in enumerate(f"\n{text}".split(f"\n{RESTART_LINE}")):
                if index:
                    self.tracker, self._restarted = self.tracker.after_restart(), True
                lines = part.partition("\n")[2]
                for reading in self._scanner.readings(self.tracker, lines, every_line=True):
                    self._note(reading)
            if time.process_time() > deadline:
                return self.reader.offset >= self.reader.size()
        return True

    def snapshot(self) -> dict[str, Any]:
        """Return the JSON state from which another reader can continue."""
        place = {"offset": self.reader.offset, "mark": self.reader.mark}
        own = {"restarted": self._restarted, "extremes": self.extremes}
        return {**asdict(self.tracker), **place, **own}

    def _note(self, line: Reading) -> None:
        tracker, strength = self.tracker, self.tracker.loss_strength
        reading = tracker.note(line, None)
        if 0 < strength < tracker.loss_strength and not self._restarted:
            # The values so far under this name were not from the lines that hold the step.
            self.extremes.pop(tracker.loss_name, None)
        if line.bar and line.step == 0:
            return  # an epoch's bar still shows earlier values, or placeholders for them
        for name, value in reading.metrics.items():
            if name in tracker.metrics:
                widen(self.extremes, name, value)
        if reading.tokens_per_s is not None:
            widen(self.extremes, "tokens_per_s", reading.tokens_per_s)
