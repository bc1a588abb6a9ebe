"""Find what a line says of a failure: a known one, a family, or only that it is fatal."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from .catalog import exits, markers
from .catalog.fatal_lines import FORMS, GLOG_ERROR, Form
from .failures import FAILURES, IN_THE_LOG, Failure
from .prefilter import shape

# The first letters of each word. They are an index to the few signatures that a line can hold.
_WORD_START = re.compile(r"([a-z]{4})[a-z]*")
_LOGGED_AS_NO_ERROR = re.compile(
    r"\b(?:(?<!NCCL )WARN|INFO|DEBUG|Warning\b)|Warning: |\b[WIV]\d{3,4} \d|\d: [WI] "
)
_MAX_FATAL_LINE_LENGTH = 2000


def regex_of(signature: str) -> str:
    """Translate a signature into a regular expression that Python and `grep -E` both read."""
    parts = (re.sub(r"[][\\.*+?(){}|]", r"\\\g<0>", part) for part in signature.split("..."))
    return ".{0,120}".join(parts)


def hint_of(signature: str) -> str:
    """Return literal text that every line with this signature contains."""
    return max(signature.strip("^$").split("..."), key=len)


@lru_cache(maxsize=2)
def _word_starts(line: str) -> frozenset[str]:
    return frozenset(_WORD_START.findall(line.lower()))


@cache
def _compiled(signature: str) -> re.Pattern[str]:
    # A signature that begins with NaN must not match the end of a longer word, or its start.
    return re.compile(regex_of(signature).replace("NaN", r"\bNaNs?\b"), re.IGNORECASE)


class Signatures:
    """A list of signatures, which is searched in a time that hardly depends on its length."""

    def __init__(self, signatures: Iterable[str]) -> None:
        self._signatures = list(signatures)

    @cached_property
    def _index(self) -> dict[str, list[tuple[int, str]]]:
        """Return the number and the hint of each signature, under the rarest of its words."""
        # In a log, other text may be glued to the first word, so that one is the last choice.
        words = [_WORD_START.findall(hint_of(one).lower()) for one in self._signatures]
        words = [own[1:] or own or [""] for own in words]
        uses = Counter(word for own in words for word in own)
        index: dict[str, list[tuple[int, str]]] = {}
        for number, (signature, own) in enumerate(zip(self._signatures, words)):
            entry = (number, hint_of(signature).lower())
            index.setdefault(min(own, key=uses.__getitem__), []).append(entry)
        return index

    def search(self, line: str) -> tuple[int, int] | None:
        """Return the number of the first signature that a line holds, and where it begins."""
        index = self._index
        if not (words := index.keys() & _word_starts(line)) and "" not in index:
            return None
        lower = line.lower()
        entries = (entry for word in (*words, "") for entry in index.get(word, ()))
        for number in sorted([number for number, hint in entries if hint in lower]):
            if found := _compiled(self._signatures[number]).search(line):
                return number, found.start()
        return None


class Named(NamedTuple):
    failure: Failure
    start: int  # where in the line its signature begins
    sure: bool = True  # false for a broad signature


class _Table:
    def __init__(self, rows: Sequence[tuple[Failure, str]], sure: bool) -> None:
        self._sure = sure
        self._rows, self._signatures = rows, Signatures(signature for _, signature in rows)

    def search(self, line: str) -> Named | None:
        found = self._signatures.search(line)
        return Named(self._rows[found[0]][0], found[1], self._sure) if found else None


SECONDARY = Signatures(markers.SECONDARY_ERRORS)
HARMLESS_BEFORE = Signatures(markers.HARMLESS_IF_BEFORE)
HARMLESS_AFTER = Signatures(markers.HARMLESS_IF_AFTER)
TRAINING_ENDED = Signatures(markers.TRAINING_ENDED)
AT_SHUTDOWN = Signatures(markers.SHUTDOWN_ERRORS)
_HARMLESS_COMPLAINT = Signatures(markers.HARMLESS_COMPLAINTS)
_KNOWN = _Table([(row, one) for row in IN_THE_LOG for one in row.signatures], sure=True)
_BROAD = _Table([(row, one) for row in IN_THE_LOG for one in row.broad], sure=False)

# A line that holds one of these needs a full analysis.
HINTS = [hint_of(signature) for failure in IN_THE_LOG for signature in failure.signatures]
HINTS += map(hint_of, (*markers.HARMLESS_IF_BEFORE, *markers.HARMLESS_IF_AFTER))
# These count even if the job carries on.
RARE_HINTS = [hint_of(one) for row in IN_THE_LOG if row.lasting for one in row.signatures]
RARE_HINTS += map(hint_of, markers.TRAINING_ENDED)
HINTS += RARE_HINTS
# A line that holds one of these needs it only if it `may_be_fatal`.
LOOSE_HINTS = [*exits.HINTS, *(hint for form in FORMS for hint in form.hints)]
LOOSE_HINTS.remove(GLOG_ERROR)
# A line whose shape matches this needs it too.
HINT_PATTERN = f"{GLOG_ERROR}(?<![a-z]{GLOG_ERROR})".encode()
_FORMS = [(form, [shape(hint).decode() for hint in form.hints]) for form in FORMS]


def identify(line: str) -> Named | None:
    """Return the failure that a line states in known words, or as a process's fatal signal."""
    if known := _KNOWN.search(line):
        return known
    ending = exits.read_exit(line)
    return Named(FAILURES[ending.kind], ending.start) if ending and ending.by_signal else None


def classify(error: str) -> Named | None:
    """Name a line that is already taken for an error, by its family if nothing says more."""
    known = identify(error)
    if known and known.failure.role != "warning":
        return known
    ending = exits.read_exit(error)
    return _BROAD.search(error) or (ending and Named(FAILURES[ending.kind], ending.start, False))


@lru_cache(maxsize=2)
def fatal_form(line: str) -> tuple[Form, int] | None:
    """Return the form of a line that may be a program's last words, and where they begin."""
    line = line[:_MAX_FATAL_LINE_LENGTH]
    holds = shape(line).decode("latin-1").__contains__
    for form, hints in _FORMS:
        if any(map(holds, hints)) and (found := re.search(form.pattern, line)):
            excused = _LOGGED_AS_NO_ERROR.search(line, 0, found.end()) or (
                form.weak and _HARMLESS_COMPLAINT.search(line)
            )
            return None if excused else (form, found.start())
    return None


def may_be_fatal(line: str) -> bool:
    """Whether a line has the form of last words or of an exit report, whatever its digits."""
    line = without_bar(line)
    return bool(fatal_form(line)) or exits.mentions_an_exit(line)


def without_bar(line: str) -> str:
    """Return the text that was printed onto the end of a progress bar, or else the whole line."""
    bar = line.rfind("%|")
    return line if bar < 0 else line[line.find("]", bar) + 1 :]
