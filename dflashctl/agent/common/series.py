"""A metric's curve, kept in a bounded number of points however long the run is."""

from __future__ import annotations

import math

from .messages import Point


class Series:
    """A curve of bounded size. It averages more neighbouring points as the run gets longer."""

    def __init__(self, limit: int) -> None:
        self._limit, self._width = limit, 1
        self._buckets: list[tuple[int, float, int]] = []  # last step, sum, count

    def add(self, step: int, value: float) -> None:
        last, total, count = self._buckets[-1] if self._buckets else (None, 0.0, self._width)
        if count < self._width or step == last:
            self._buckets[-1] = (step, total + value, count + 1)
            return
        if len(self._buckets) >= self._limit:
            pairs = zip(self._buckets[::2], self._buckets[1::2])
            odd = self._buckets[-1:] if len(self._buckets) % 2 else []
            self._buckets = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs] + odd
            self._width *= 2
        self._buckets.append((step, value, 1))

    def rewind(self, step: int) -> None:
        """Drop the steps that a job does again from its checkpoint."""
        self._buckets = [bucket for bucket in self._buckets if bucket[0] < step]

    def points(self) -> list[Point]:
        # The sum of huge values may overflow, and JSON has no infinity.
        return [(step, sum_ / count) for step, sum_, count in self._buckets if math.isfinite(sum_)]
