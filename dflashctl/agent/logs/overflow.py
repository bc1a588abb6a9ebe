"""Tell the endless overflows of a diverged fp16 run from the few that find its loss scale."""

from __future__ import annotations

import re
from typing import TypedDict

HINT = "overflow"
_NUMBER = r"(\d+(?:\.\d+)?(?:e-?\d+)?)"
# DeepSpeed states the old scale too. Each rank may print the line, and only the first one counts.
_OVERFLOW = re.compile(
    rf"(?i)overflow(?!! Rank [1-9]).{{0,80}}?loss scale:? (?:{_NUMBER}, reducing )?to:? {_NUMBER}"
)
# DeepSpeed goes no lower than 1 by default. Other trainers can work far below that.
_FLOOR, _VANISHED = 1.0, 1e-4
_AT_THE_FLOOR, _AT_ONE_SCALE = 3, 20
# The progress (`headway`) after an overflow that shows that steps are taken again.
_RECOVERED_AFTER = 8


class Overflows(TypedDict):
    """Overflows in a row that a lower loss scale can no longer cure."""

    count: int
    needed: int  # how many of them prove divergence
    line: int
    headway: int  # the tracker's, at the last of them
    message: str


def after_line(streak: Overflows | None, text: str, line: int, headway: int) -> Overflows | None:
    """Return the streak of overflows as it stands after a line of the log."""
    if not (found := _OVERFLOW.search(text)):
        return streak
    old, new = float(found[1] or "nan"), float(found[2])
    exhausted = new <= (_FLOOR if found[1] else _VANISHED)
    if not exhausted and old != new:
        return None
    if not streak or headway - streak["headway"] > _RECOVERED_AFTER:
        streak = Overflows(count=0, needed=0, line=line, headway=0, message="")
    return Overflows(
        count=streak["count"] + 1,
        needed=_AT_THE_FLOOR if exhausted else _AT_ONE_SCALE,
        line=streak["line"],
        headway=headway,
        message=text[found.start() : found.end()],
    )


def is_endless(streak: Overflows | None, headway: int) -> bool:
    if not streak:
        return False
    return streak["count"] >= streak["needed"] and headway - streak["headway"] <= _RECOVERED_AFTER
