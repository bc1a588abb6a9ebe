"""Find the table's wordings in a line, and tell an error from text that only quotes one."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .failures import ECHOES, EXCUSES_WHAT_CAME_BEFORE, EXCUSES_WHAT_FOLLOWS, IN_THE_LOG, Failure
from .prefilter import shape

_SAMPLE = re.compile(
    r"\b(?:samples?|prompt|generat(?:ed|ion)|response|completion|answer|question|text|user"
    r"|assistant|prediction|example|decoded|model output)\b[ \w#\[\]'\"]{0,12}[:=>]",
    re.IGNORECASE,
)
_OPEN_QUOTE = re.compile(r"""(?:^|[\s:=(\[{])(?:"[^"]*|'(?:[^']|'(?=[a-z]))*|`[^`]*)$""")
_ALARM = re.compile(r"error|fatal|critical|exception|warn|what\(\)", re.IGNORECASE)
_LOOK_BACK = 400


def regex_of(wording: str) -> str:
    """In the syntax that both Python and `grep -E` read."""
    parts = (re.sub(r"[][\\.*+?(){}|]", r"\\\g<0>", part) for part in wording.split("..."))
    return ".{0,120}".join(parts)


def hint_of(wording: str) -> str:
    """Text that every line with this wording holds."""
    return max(wording.strip("^$").split("..."), key=len)


class Wordings:
    def __init__(self, wordings: Iterable[str]) -> None:
        self._wordings = [(shape(hint_of(wording)), wording) for wording in wordings]

    def search(self, line: str, shaped: bytes) -> re.Match[str] | None:
        for hint, wording in self._wordings:
            if hint in shaped and (found := re.search(regex_of(wording), line, re.IGNORECASE)):
                return found
        return None


ECHO = Wordings(ECHOES)
EXCUSE_BEFORE = Wordings(EXCUSES_WHAT_FOLLOWS)
EXCUSE_AFTER = Wordings(EXCUSES_WHAT_CAME_BEFORE)
_KNOWN = [(failure, Wordings(failure.wordings)) for failure in IN_THE_LOG]
HINTS = [
    hint_of(wording)
    for group in (
        *(failure.wordings for failure in IN_THE_LOG),
        EXCUSES_WHAT_FOLLOWS,
        EXCUSES_WHAT_CAME_BEFORE,
    )
    for wording in group
]


def identify(line: str) -> tuple[Failure, int] | None:
    """The failure that this line states, and where its wording begins."""
    shaped = shape(line)
    for failure, wordings in _KNOWN:
        if found := wordings.search(line, shaped):
            return failure, found.start()
    return None


def is_quoted(line: str, start: int) -> bool:
    """Whether what begins at `start` is sample text, or stands in quotes on a calm line."""
    before = line[max(0, start - _LOOK_BACK) : start]
    opening = _SAMPLE.search(before) or _OPEN_QUOTE.search(before)
    return bool(opening and not _ALARM.search(before, 0, opening.start()))
