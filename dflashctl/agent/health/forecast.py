"""Forecast when a disk or a GPU will be full, from samples of its free space."""

from __future__ import annotations

from typing import NamedTuple

# A change counts once it amounts to this share of what is free.
_RESOLUTION = 1 / 30
_KEPT_LEVELS = 64
# A job that keeps its last three checkpoints writes four before it removes one.
_UNTYPICAL_BURSTS = 4
# At least this share of the growth must lie in the later half of its time.
_LATE_SHARE = 0.4
_SLACK_SECONDS = 2.0


class _Level(NamedTuple):
    since: float
    free: float


class Forecast:
    """Extrapolate only growth that has lasted: space that is given back is forgotten.

    `reach` is how far to extrapolate, as a multiple of the growth that has been seen. With
    `checkpoints`, two bursts of growth are enough if a third would not fit.
    """

    def __init__(self, reach: float, checkpoints: bool = False) -> None:
        self._reach, self._checkpoints = reach, checkpoints
        self._now, self.free = 0.0, float("inf")  # the latest sample
        # Falling amounts of free space, each with the time since which there has been no more.
        self._levels: list[_Level] = []
        # Of the rises that were given back: the least that they left free, and the longest.
        self._tooth_free, self._tooth_seconds = float("inf"), 0.0
        self._given_back = float("-inf")

    def add(self, now: float, free: float) -> None:
        self._now, self.free = now, free
        levels, since = self._levels, now
        while levels and levels[-1].free < free * (1 - _RESOLUTION):
            since, least = levels.pop()
            self._tooth_free = min(self._tooth_free, least)
            self._tooth_seconds = max(self._tooth_seconds, now - since)
            self._given_back = now
        if not levels or free < levels[-1].free * (1 - _RESOLUTION):
            levels.append(_Level(since, free))
            del levels[:-_KEPT_LEVELS]

    def seconds_left(self) -> float | None:
        """Return the time until nothing is free, or None if nothing says that it will come."""
        levels = self._lasting_levels()
        for first in reversed(range(len(levels) - 2)):
            if rate := self._rate(levels[first].free, levels[first + 1 :]):
                return max(0.0, levels[-1].free / rate - (self._now - levels[-1].since))
        return None

    def _lasting_levels(self) -> list[_Level]:
        """Leave out the latest rise while it is like an earlier one that was given back."""
        latest = [level for level in self._levels if level.since > self._given_back]
        if (
            latest
            and self.free >= self._tooth_free * (1 - _RESOLUTION)
            and latest[-1].since - latest[0].since <= 2 * self._tooth_seconds
        ):
            return self._levels[: -len(latest)]
        return self._levels

    def _rate(self, free_before: float, levels: list[_Level]) -> float | None:
        """Return the growth per second over these levels, if it is reason enough for a forecast."""
        last, growth = levels[-1], free_before - levels[-1].free
        if self.free >= max(self._reach, 1) * growth:
            return None
        gaps = [later.since - earlier.since for earlier, later in zip(levels, levels[1:])]
        longest = max(gaps)
        if not longest or self._now - last.since > 2 * longest + _SLACK_SECONDS:
            return None  # the growth has stopped
        ends = [level for level, gap in zip(levels, gaps) if gap > longest / 4] + [last]
        before = [free_before, *(level.free for level in ends)]
        bursts = [earlier - level.free for earlier, level in zip(before, ends)]
        rate = (ends[0].free - last.free) / (last.since - ends[0].since)
        stays = self._now - last.since >= _SLACK_SECONDS  # an older one may be about to go
        if self._checkpoints and stays and self.free < min(*bursts, self._tooth_free):
            return rate
        halfway = (levels[0].since + last.since) / 2
        late = min(level.free for level in levels if level.since <= halfway) - last.free
        if late < _LATE_SHARE * growth:
            return None  # it is levelling off
        typical = growth - _UNTYPICAL_BURSTS * max(bursts)
        return rate if self.free < self._reach * typical else None
