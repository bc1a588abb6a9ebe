"""Recognise a frame of a progress bar, as tqdm, rich, Keras and their imitators draw it."""

from __future__ import annotations

import re
from typing import NamedTuple

from .fields import label_scope
from .tokens import IDLE_LABEL

_COUNT = r"\d{1,15}(?:\.\d{1,3})?[kMG]?"
_BAR = re.compile(
    r"(?=[\d━╸╺─])(?<![\d.━╸╺─])(?:"
    rf"(?:\d{{1,3}}% ?(?:\|[^|]{{0,400}}\||[━╸╺─█ ]{{0,200}})|[━╸╺─]{{4,200}}) {{0,9}}"
    rf"(?P<done>{_COUNT})/(?P<total>{_COUNT})"
    rf"|(?P<endless>{_COUNT}) ?[A-Za-z]{{1,10}}(?= \[\d\d?:\d\d[:\d]*, )"
    r"|(?P<keras>\d{1,15})/(?P<of>\d{1,15}|Unknown) (?:\[[=>.]{4,99}\]|━{4,99}|(?=- \d+s )))"
)
_HINTS = ("%", "━", "─", " [", "s ")
_RATE = re.compile(r"(\d{1,9}\.?\d{0,9}) ?(?:(it|steps?|batch|ba)/s|(m?)s/(?:it|step|batch|ba))")
_TRAINING = re.compile(r"train|epoch|step|iter|tun(?:e|ing)", re.I)
_NO_LABEL = re.compile(r"(?:[\W\d]|rank|std(?:out|err)|default)*")
_OTHER_WORK = re.compile(
    r"load|fetch|map\b|tokeniz|generat|predict|sav|writ|process|split|scan", re.I
)


class Bar(NamedTuple):
    label: str
    done: str
    total: str | None
    postfix: str  # the times, the rate and the values that the job added
    rest: str | None  # what was printed right after the frame; None if the frame has no end mark

    @property
    def evaluates(self) -> bool:
        return label_scope(self.label) not in ("", "best") or "sanity" in self.label.lower()

    @property
    def counts_steps(self) -> bool:
        amounts = any(unit in self.postfix for unit in ("B/s", "examples/s", " 0us/step"))
        return self.done.isdigit() and (self.total or "0").isdigit() and not amounts

    @property
    def labelled_training(self) -> bool:
        return bool(_TRAINING.search(self.label)) and not _OTHER_WORK.search(self.label)

    @property
    def unlabelled(self) -> bool:
        return bool(_NO_LABEL.fullmatch(self.label))

    @property
    def waits(self) -> bool:
        return bool(IDLE_LABEL.search(self.label))

    @property
    def steps_per_s(self) -> float | None:
        rate = _RATE.search(self.postfix)
        if not rate or not (value := float(rate[1])):
            return None
        return value if rate[2] else (1000 if rate[3] else 1) / value


def find_bar(line: str) -> Bar | None:
    found = _BAR.search(line) if any(map(line.__contains__, _HINTS)) else None
    if not found:
        return None
    done = found["done"] or found["endless"] or found["keras"]
    total = found["total"] or found["of"]
    postfix, rest = line[found.end() :], None
    if postfix.startswith(" [") and (end := _closing(postfix)):
        postfix, rest = postfix[:end], postfix[end:]
    return Bar(line[: found.start()], done, None if total == "Unknown" else total, postfix, rest)


def _closing(text: str) -> int:
    """Return the offset after the bracket that closes the first one, or 0."""
    end = text.find("]") + 1
    while end and text.count("[", 0, end) > text.count("]", 0, end):
        end = text.find("]", end) + 1
    return end
