"""Tell a counter that moves from one that repeats, as when stuck ranks print their last steps."""

from __future__ import annotations

# The latest distinct values of each counter, by a key that holds none of the log's text.
Recent = dict[str, list[float]]

_MAX_COUNTERS = 16


def is_new(recent: Recent, key: object, value: float, depth: int = 4) -> bool:
    """Record a counter's value, and return whether it is none of its last `depth` values."""
    values = recent[str(key)] = recent.pop(str(key), [])
    if len(recent) > _MAX_COUNTERS:
        del recent[next(iter(recent))]
    if value in values:
        return False
    values[:] = [*values, value][-depth:]
    return True


def rises(recent: Recent, key: object, value: float) -> bool:
    """Record a counter's value, and return whether it is new and above the one before."""
    before = recent.get(str(key), [value])[-1]
    return is_new(recent, key, value) and value > before
