"""Measuring how long the pipeline's threads wait, and advising on the bottleneck."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from trainer.utils import log

_WINDOW_STEPS = 20
# The targets' threshold is higher: they also idle while the optimizer runs, and need some slack.
_STARVED_SHARE = 0.25
_BLOCKED_SHARE = 0.6
_EXCHANGE_SHARE = 0.25
_RANK_WAIT_SHARE = 0.25
_RANK_ADVICE = (
    "this rank waits for the network or a slower rank {:.0%} of the time: "
    "raise --batches-per-step, or run fewer ranks"
)


class Stopwatch:
    """Measures the mean time that some threads have waited, including waits in progress."""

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
    """Durations in seconds. The field names are keys of metrics.jsonl."""

    step_s: float
    data_wait_s: float
    """A target thread waited for a packed batch."""
    target_wait_s: float
    """A target thread waited for room in a drafter's queue."""
    drafter_wait_s: float
    """A drafter thread waited for hidden states."""
    exchange_s: float = field(default=0.0, kw_only=True)
    """All drafter GPUs waited while weights or gradients were copied between them."""

    def since(self, start: "Times") -> "Times":
        return Times(
            **{name: max(0.0, now - vars(start)[name]) for name, now in vars(self).items()}
        )


def advice(steps: list[Times]) -> tuple[str, str] | None:
    """Return the name of the bottleneck and the advice for it, or None if there is none."""
    total = sum(times.step_s for times in steps)
    data = sum(times.data_wait_s for times in steps) / total
    exchange = sum(times.exchange_s for times in steps) / total
    # The targets idle during the exchange too, and another drafter would only make that longer.
    blocked = sum(times.target_wait_s for times in steps) / total - exchange
    starved = sum(times.drafter_wait_s for times in steps) / total
    if starved > _STARVED_SHARE and data > _STARVED_SHARE:
        return "data", (
            f"reading data is the bottleneck, and the targets wait {data:.0%} of the time: "
            "put --token-cache on a faster disk"
        )
    if starved > _STARVED_SHARE:
        return "targets", (
            f"the targets are the bottleneck, and the drafters wait {starved:.0%} of the time: "
            "move a device to --target-devices, or raise --anchors"
        )
    if exchange > _EXCHANGE_SHARE:
        return "exchange", (
            f"copying gradients and weights between the drafters takes {exchange:.0%} of the time: "
            "raise --batches-per-step, or list fewer --drafter-devices"
        )
    if blocked > _BLOCKED_SHARE:
        return "drafters", (
            f"the drafters are the bottleneck, and the targets wait {blocked:.0%} of the time: "
            "move a device to --drafter-devices, or lower --anchors"
        )
    return None


class Adviser:
    """Prints advice on the bottleneck, once for each kind."""

    def __init__(self, *, sides: bool = True) -> None:
        """With `sides` false, it does not compare the targets with the drafters."""
        self._sides, self._rank_wait_s = sides, 0.0
        self._steps: list[Times] = []
        self._given: set[str] = set()

    def observe(self, times: Times, rank_wait_s: float = 0.0) -> None:
        self._steps.append(times)
        self._rank_wait_s += rank_wait_s
        if len(self._steps) < _WINDOW_STEPS:
            return
        found = advice(self._steps) if self._sides else None
        # Targets also idle while this rank waits for the others, so that wait takes precedence.
        if (share := self._rank_wait_s / sum(t.step_s for t in self._steps)) > _RANK_WAIT_SHARE:
            found = "ranks", _RANK_ADVICE.format(share)
        self._steps, self._rank_wait_s = [], 0.0
        if found and found[0] not in self._given:
            self._given.add(found[0])
            log.notice(f"advice: {found[1]}")
