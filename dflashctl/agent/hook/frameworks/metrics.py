"""Turn what a job logs into plain numbers, and tell training from evaluation by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import isclose
from numbers import Real
from typing import Any

from ..outbox import outbox

_MAX_VALUES = 100  # in one fact, which keeps it within a packet
_MAX_NAME = 100
_MAX_NAMES = 1000
_EVALUATION = {"val", "valid", "validation", "eval", "evaluation", "test", "dev", "held", "heldout"}
_NOT_THE_LOSS = {
    "scale",
    "scaler",
    "scaling",
    "weight",
    "coef",
    "best",
    "min",
    "max",
    "std",
    "time",
}
_PLAIN_LOSS = {"loss", "train", "training", "total", "step", "batch"}

_last: dict[str, tuple[str, int | None, float]] = {}


class _Framework:
    gives_loss = False  # then no tracker's value is the training loss


framework = _Framework()


def number(value: Any) -> float | None:
    """Return the value as a float, unless it is no number or lies on a device."""
    if isinstance(value, (float, int)):
        return float(value)
    # A subclass, such as DTensor, could talk to other ranks when it is read.
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        readable = value.is_cpu and value.numel() == 1 and not value.is_complex()
        return float(value.item()) if readable else None
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return float(value.item()) if value.size == 1 and value.dtype.kind in "fiu" else None
    return float(value) if isinstance(value, Real) else None


def numbers(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Return the values that are numbers. Those of a nested mapping are named `outer/inner`."""
    found = {}
    for name, value in values.items():
        plain = number(value)
        if plain is not None:
            found[f"{prefix}{name}"] = plain
        elif isinstance(value, dict):
            found.update(numbers(value, f"{prefix}{name}/"))
    return found


@lru_cache(maxsize=_MAX_NAMES)
def _words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def is_evaluation(name: str) -> bool:
    return not _EVALUATION.isdisjoint(_words(name))


def as_evaluation(values: Mapping[str, float], prefix: str) -> dict[str, float]:
    """Put the prefix before each name that does not already say that it is an evaluation's."""
    return {name if is_evaluation(name) else prefix + name: value for name, value in values.items()}


@lru_cache(maxsize=_MAX_NAMES)
def _distance_from_loss(name: str) -> int | None:
    words = _words(name)
    if "loss" not in words or words & _NOT_THE_LOSS or is_evaluation(name):
        return None
    return len(words - _PLAIN_LOSS)


def training_loss(names: Iterable[str]) -> str | None:
    """Return the plainest name of a training loss: `train/loss` wins over `train/aux_loss`."""
    losses = [name for name in names if _distance_from_loss(name) is not None]
    return min(losses, key=lambda name: _distance_from_loss(name) or 0, default=None)


def is_plain_loss(name: str) -> bool:
    return _distance_from_loss(name) == 0


def send(source: str, step: int | None, values: Mapping[str, float], loss: str | None) -> None:
    """Send the values that have not just been sent, from this source or from another."""
    if len(_last) > _MAX_NAMES:
        _last.clear()
    new = []
    for name, value in values.items():
        if len(name) <= _MAX_NAME and not _is_repeat(name, source, step, value):
            _last[name] = source, step, value
            new.append((name, value))
    # An escaped character takes up to 12 bytes.
    size = _MAX_VALUES if all(name.isascii() for name, _ in new) else _MAX_VALUES // 4
    for start in range(0, min(len(new), _MAX_NAMES), size):
        group = dict(new[start : start + size])
        outbox.logged(step, group, loss if loss in group else None)


def _is_repeat(name: str, source: str, step: int | None, value: float) -> bool:
    if name not in _last:
        return False
    last_source, last_step, last_value = _last[name]
    if step is None or last_step is None:
        if source == last_source:
            return False
    elif step != last_step:
        return False
    # TensorBoard keeps single precision.
    return isclose(value, last_value, rel_tol=1e-6) or repr(value) == repr(last_value)
