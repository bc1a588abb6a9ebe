"""Find the metric that a user means among those that a run reports."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from .errors import UsageError
from .text import some


def find_metric(wanted: str, names: Collection[str]) -> str | None:
    """Letter case and separators need not match, so `val_loss` finds `val loss` and `Val/Loss`."""
    if wanted in names:
        return wanted
    return next((name for name in names if _folded(name) == _folded(wanted)), None)


def unknown_metric(flag: str, wanted: str, names: Iterable[str]) -> UsageError:
    """Return an error that lists the metrics, with the most similar ones first."""
    from difflib import SequenceMatcher

    def likeness(name: str) -> float:
        return SequenceMatcher(None, _folded(name), _folded(wanted)).ratio()

    listed = some(sorted(sorted(names), key=likeness, reverse=True), 30)
    return UsageError(f"{flag}: no run reports {wanted!r}", f"pick one of these: {listed}")


def _folded(name: str) -> str:
    return re.sub(r"[ /.-]", "_", name.lower())
