"""Tell an error from text that only quotes one, such as a sample that a model wrote."""

from __future__ import annotations

import re

_LABELS = (
    r"samples?|prompt|generat(?:ed|ion)s?|response|completion|answer|question|text|user"
    r"|assistant|prediction|example|decoded|model output"
)
_SAMPLE = re.compile(rf"\b(?:{_LABELS})\b[ \w#\[\]'\"]{{0,12}}[:=>]", re.IGNORECASE)
_BANNER = re.compile(rf"[-=#*\[<]+ ?(?:{_LABELS})\b[ \w#/]{{0,24}}[-=#*\]>]*$", re.IGNORECASE)
_RULE = re.compile(r"[-=#*]{3,}(?: ?end\b.*)?$", re.IGNORECASE)
_OPEN_QUOTE = re.compile(r"""(?:^|[\s:=(\[{])(?:"[^"]*|'(?:[^']|'(?=[a-z]))*|`[^`]*)$|^\s*> """)
_ALARM = re.compile(r"error|fatal|critical|exception|warn|what\(\)", re.IGNORECASE)
_MEASURED = re.compile(r"(?:loss|step|iter)\W{1,3}\d|%\|", re.IGNORECASE)
_LOOK_BACK = 400


def is_quoted(line: str, start: int) -> bool:
    """Whether the text at `start` is a sample, or is quoted on a line that reports no error."""
    before = line[max(0, start - _LOOK_BACK) : start]
    opening = before and (_SAMPLE.search(before) or _OPEN_QUOTE.search(before))
    return bool(opening and not _ALARM.search(before, 0, opening.start()))


def ends_in_a_sample(text: str) -> bool:
    """Whether the line after these whole lines belongs to a sample of several lines."""
    after = ""
    for line in reversed(text.replace("\r", "\n").split("\n")):
        if label := _SAMPLE.search(line):
            rest = line[label.end() :].strip()
            if not rest or (rest + after).endswith(":") or _is_open(rest + after):
                return True
        if _BANNER.match(line):
            return True
        if _MEASURED.search(line) or _RULE.match(line):
            break
        after = f" {line}{after}".rstrip()
    return after.count("```") % 2 == 1


def _is_open(text: str) -> bool:
    return text.count("```") % 2 == 1 or (text[:1] == '"' and text.count('"') % 2 == 1)
