"""Check that parsed JSON has the keys and types that its readers rely on.

A shape is one of these:

    str, int, None, "text"    a value of that type, or that very value
    re.compile(...)           text that matches
    (a, b)                    either shape
    [a]                       a list of that shape; [a, b] is a pair
    {str: a}                  an object with any keys, and values of that shape
    {"key": a, "other?": b}   an object with these keys, and any more; "?" marks an optional key
"""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

NUMBER = (int, float)


def fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, type):
        return isinstance(value, shape)
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.fullmatch(value))
    if isinstance(shape, tuple):
        return any(fits(value, choice) for choice in shape)
    if isinstance(shape, list) and isinstance(value, list):
        if len(shape) == 1:
            return _all_fit(value, shape[0])
        return len(value) == len(shape) and all(map(fits, value, shape))
    if isinstance(shape, dict) and isinstance(value, dict):
        if str in shape:
            return _all_fit(value.values(), shape[str])
        return all(
            fits(value[name], inner) if (name := key.rstrip("?")) in value else name != key
            for key, inner in shape.items()
        )
    return bool(value == shape)


def _all_fit(values: Any, shape: Any) -> bool:
    """The first two cases are many times as fast, for long lists of ids and of a curve's points."""
    if isinstance(shape, type) or shape == NUMBER:
        return all(issubclass(kind, shape) for kind in set(map(type, values)))
    if shape == [NUMBER, NUMBER]:
        pairs = _all_fit(values, list) and set(map(len, values)) <= {2}
        return pairs and _all_fit(chain.from_iterable(values), NUMBER)
    return all(fits(value, shape) for value in values)
