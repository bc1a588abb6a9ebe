"""Find a failure's signature in a line, and tell an error from text that only quotes one."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .failures import HARMLESS_IF_AFTER, HARMLESS_IF_BEFORE, IN_THE_LOG, SECONDARY_ERRORS, Failure
from .prefilter import shape

_SAMPLE = re.compile(
    r"\b(?:samples?|prompt|generat(?:ed|ion)|response|completion|answer|question|text|user"
    r"|assistant|prediction|example|decoded|model output)\b[ \w#\[\]'\"]{0,12}[:=>]",
    re.IGNORECASE,
)
_OPEN_QUOTE = re.compile(r"""(?:^|[\s:=(\[{])(?:"[^"]*|'(?:[^']|'(?=[a-z]))*|`[^`]*)$""")
_ALARM = re.compile(r"error|fatal|critical|exception|warn|what\(\)", re.IGNORECASE)
_LOOK_BACK = 400


def regex_of(signature: str) -> str:
    """Translate a signature into a regular expression that Python and `grep -E` both read."""
    parts = (re.sub(r"[][\\.*+?(){}|]", r"\\\g<0>", part) for part in signature.split("..."))
    return ".{0,120}".join(parts)


def hint_of(signature: str) -> str:
    """Return literal text that every line with this signature contains."""
    return max(signature.strip("^$").split("..."), key=len)


class Signatures:
    def __init__(self, signatures: Iterable[str]) -> None:
        self._signatures = [(shape(hint_of(signature)), signature) for signature in signatures]

    def search(self, line: str, shaped: bytes) -> re.Match[str] | None:
        for hint, signature in self._signatures:
            if hint in shaped and (found := re.search(regex_of(signature), line, re.IGNORECASE)):
                return found
        return None


SECONDARY = Signatures(SECONDARY_ERRORS)
HARMLESS_BEFORE = Signatures(HARMLESS_IF_BEFORE)
HARMLESS_AFTER = Signatures(HARMLESS_IF_AFTER)
_KNOWN = [(failure, Signatures(failure.signatures)) for failure in IN_THE_LOG]
HINTS = [hint_of(signature) for failure in IN_THE_LOG for signature in failure.signatures]
HINTS += map(hint_of, (*HARMLESS_IF_BEFORE, *HARMLESS_IF_AFTER))


def identify(line: str) -> tuple[Failure, int] | None:
    """Return the failure that this line states, and the index where its signature begins."""
    shaped = shape(line)
    for failure, signatures in _KNOWN:
        if found := signatures.search(line, shaped):
            return failure, found.start()
    return None


def is_quoted(line: str, start: int) -> bool:
    """Whether the text at `start` is a sample, or is quoted on a line that reports no error."""
    before = line[max(0, start - _LOOK_BACK) : start]
    opening = _SAMPLE.search(before) or _OPEN_QUOTE.search(before)
    return bool(opening and not _ALARM.search(before, 0, opening.start()))
