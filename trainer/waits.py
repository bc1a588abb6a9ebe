"""How long each side of the pipeline stood idle, and what to do about it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainer import log

_STEPS_JUDGED = 20
# Targets also rest while the optimizer runs, and some slack on their side keeps drafters fed.
_STARVED_SHARE = 0.25
_BLOCKED_SHARE = 0.6


class Stopwatch:
    """The mean time that some threads have waited so far. A wait under way counts too."""

    def __init__(self, threads: int) -> None:
        self._threads, self._lock = threads, threading.Lock()
        self._waiting, self._offset = 0, 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._change(+1)
        try:
            yield
        finally:
            self._change(-1)

    def _change(self, by: int) -> None:
        with self._lock:
            self._waiting += by
            self._offset -= by * time.perf_counter()

    def read(self) -> float:
        with self._lock:
            return (self._offset + self._waiting * time.perf_counter()) / self._threads


@dataclass(frozen=True)
class Times:
    """Seconds. The names are keys of metrics.jsonl."""

    step_s: float
    data_wait_s: float
    """A target thread waited for a packed batch."""
    target_wait_s: float
    """A target thread waited for room in a drafter's queue."""
    drafter_wait_s: float
    """A drafter thread waited for hidden states."""

    def since(self, start: "Times") -> "Times":
        return Times(*(max(0.0, now - getattr(start, name)) for name, now in vars(self).items()))


def advice(steps: list[Times]) -> tuple[str, str] | None:
    """The side that holds the other up, if one does, and what to say of it."""
    total = sum(times.step_s for times in steps)
    data = sum(times.data_wait_s for times in steps) / total
    blocked = sum(times.target_wait_s for times in steps) / total
    starved = sum(times.drafter_wait_s for times in steps) / total
    if starved > _STARVED_SHARE and data > _STARVED_SHARE:
        return "data", (
            f"the data starves the targets, which wait {data:.0%} of the time: "
            "put --token-cache on a faster disk"
        )
    if starved > _STARVED_SHARE:
        return "targets", (
            f"the targets starve the drafters, which wait {starved:.0%} of the time: "
            "move a device to --target-devices, or raise --anchors"
        )
    if blocked > _BLOCKED_SHARE:
        return "drafters", (
            f"the drafters hold up the targets, which wait {blocked:.0%} of the time: "
            "move a device to --drafter-devices, or lower --anchors"
        )
    return None


class Adviser:
    """Gives each piece of advice once."""

    def __init__(self) -> None:
        self._steps: list[Times] = []
        self._given: set[str] = set()

    def observe(self, times: Times) -> None:
        self._steps.append(times)
        if len(self._steps) == _STEPS_JUDGED:
            found, self._steps = advice(self._steps), []
            if found and found[0] not in self._given:
                self._given.add(found[0])
                log.notice(f"advice: {found[1]}")
