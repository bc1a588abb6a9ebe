"""Step, loss and throughput from a line of a log."""

from __future__ import annotations

import math
import re
from typing import TypedDict

from ..messages import Progress

_NUMBER = r"[-+]?(?:\d[\d,]{0,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?|nan\b|inf\b)"
_STEP = re.compile(
    r"(?:\b(?:global_)?step['\"]?\s?[=:]|^(?:step|iter)\s|\biteration\s)\s{0,12}(\d{1,15})\b"
    r"(?:/\s{0,12}(\d{1,15}))?",
    re.IGNORECASE,
)
_LOSS = re.compile(rf"\b(?:train[_/])?loss['\"]?(?:\s?[=:]|\s)\s{{0,12}}['\"]?({_NUMBER})", re.I)
_RATE = re.compile(
    rf"\b(?:tok(?:ens)?/s(?:ec)?|tps)\s?[=:]\s{{0,12}}({_NUMBER})([KM]?)\b"
    rf"|\b({_NUMBER})([KM]?) tok(?:ens)?/s\b(?![=:])",
    re.IGNORECASE,
)
_SCALE = {"": 1, "k": 1e3, "m": 1e6}
# A step alone counts only as `step=N`: "Step 1: download" and "iteration 0 of a retry" do not.
_PLAIN_STEP = re.compile(r"(?:^|[\s|\]])(?:global_)?step=\d")
_HINTS = ("step", "loss", "Step", "Loss")

NO_PROGRESS: Progress = {"step": None, "total_steps": None, "loss": None, "tokens_per_s": None}


class Reading(TypedDict, total=False):
    step: int | None
    total_steps: int | None
    loss: float | None
    tokens_per_s: float | None


def may_hold_progress(text: str) -> bool:
    return any(hint in text for hint in _HINTS)


def parse_progress(line: str) -> Reading:
    """What the line states, which is nothing unless it is a progress line."""
    if not may_hold_progress(line):
        return {}
    step, loss = _STEP.search(line), _LOSS.search(line)
    # Indented lines are source code in a traceback, or a dump of settings.
    if not (step and loss) and (line.startswith("  ") or not (loss or _PLAIN_STEP.search(line))):
        return {}
    reading: Reading = {}
    if step:
        reading["step"] = int(step[1])
    if step and step[2]:
        reading["total_steps"] = int(step[2])
    if loss:
        reading["loss"] = _finite(loss[1])
    if rate := _RATE.search(line):
        reading["tokens_per_s"] = _finite(rate[1] or rate[3], rate[2] or rate[4] or "")
    return reading


def _finite(text: str, unit: str = "") -> float | None:
    """JSON has no NaN, so a value that is not finite is unknown."""
    value = float(text.replace(",", "")) * _SCALE[unit.lower()]
    return value if math.isfinite(value) else None
