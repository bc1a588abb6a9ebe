"""Split a line of a log into its numbers and the text between them."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

MAX_LINE_LENGTH = 4096
# Digits that belong to a name, as in `top1`, `Acc@5` or `step-500`, are not a number. A date or a
# time of day is one token, so that its parts are never taken for counters.
_TOKEN = re.compile(
    r"((?=[-+\dnNiI])(?<![\w.@])(?<![A-Za-z]-)(?:"
    r"\d{1,4}(?:-\d\d-\d\d(?:T\d\d:[\d:.]{2,18})?|/\d\d/\d{2,4}\b|/\d\d(?= \d\d:\d\d)"
    r"|(?::\d\d){1,3}(?!\d)(?:[.,]\d{1,9})?)"
    r"|[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,5}(?!\d)|\d{1,20}(?!\d))(?:\.\d{1,30})?(?:[eE][-+]?\d{1,3})?"
    r"|(?<!of )(?:nan|NaN|NAN|Nan|inf|Inf|Infinity)\b)))"
)
_DIGITS = str.maketrans("", "", "0123456789,")
_SCALES = {"": 1, "k": 1e3, "m": 1e6}
# Labels of numbers that move while the job does no work.
IDLE_LABEL = re.compile(
    r"wait|retr[yi]|attempt|sleep|time ?out|elapsed|uptime|poll|alive|heartbeat|watchdog", re.I
)


class Template(NamedTuple):
    """What stays of a line when its numbers change."""

    gaps: tuple[str, ...]  # the text before each number, and after the last
    marks: str  # the numbers without their digits, separated by spaces

    def kinds(self) -> list[str]:
        """Return "whole", "decimal" or "clock" for each number."""
        marks = self.marks.split(" ") if len(self.gaps) > 1 else []
        return [
            "clock" if re.search(r"[:/]|^--", mark) else "decimal" if mark else "whole"
            for mark in marks
        ]


def tokenize(line: str) -> tuple[Template, list[str]]:
    """Return a line's template and the text of its numbers."""
    parts = _TOKEN.split(line)
    numbers = parts[1::2]
    return Template(tuple(parts[::2]), " ".join(numbers).translate(_DIGITS)), numbers


def whole(text: str) -> int:
    return int(text.replace(",", ""))


def finite(text: str, unit: str = "") -> float | None:
    """Parse a number, with an optional K or M. NaN and infinity become None, as JSON has none."""
    value = float(text.replace(",", "")) * _SCALES[unit.lower()]
    return value if math.isfinite(value) else None
