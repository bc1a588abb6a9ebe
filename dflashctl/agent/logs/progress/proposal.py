"""Propose a `progress_pattern` for a log in which no progress was read."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .tokens import IDLE_LABEL, Template, tokenize, whole

_MIN_LINES = 3
_MAX_LINE_LENGTH = 600
_MAX_STEP = 10**9  # a larger number that rises is a Unix time
_NOT_A_STEP = re.compile(r"(?:rank|pid|gpu|worker|port|line|time|mem\w*)\W*$", re.I)
_UNIT = re.compile(r" ?(?:m?s|secs?|seconds?|min\w*|[KMG]i?B)\b")
_LOSS = re.compile(r"loss|nll|xent|cost|err|obj|\bce\b|mse|\bl\b", re.I)
_SPECIAL = re.compile(r"[\\.^$*+?()\[\]{}|]")


def propose_pattern(text: str) -> str | None:
    """Return a pattern for the most frequent line in which a whole number keeps rising."""
    groups: dict[Template, list[tuple[str, list[str]]]] = {}
    for line in text.splitlines():
        template, numbers = tokenize(line[:_MAX_LINE_LENGTH])
        # Padding, signs and exponents vary between the lines of one print statement.
        gaps = tuple(re.sub(r"\s+", " ", gap) for gap in template.gaps)
        marks = " ".join({"whole": "", "decimal": "."}.get(kind, ":") for kind in template.kinds())
        groups.setdefault(Template(gaps, marks), []).append((line, numbers))
    ranked = sorted(groups.items(), key=lambda g: ("." in g[0].marks, len(g[1])), reverse=True)
    for template, lines in ranked:
        if len(lines) >= _MIN_LINES and not IDLE_LABEL.search(template.gaps[0]):
            for pattern, step in _patterns(template, [numbers for _, numbers in lines]):
                found = re.search(pattern, lines[-1][0])
                if found and found["step"] == lines[-1][1][step]:
                    return pattern
    return None


def _patterns(template: Template, rows: list[list[str]]) -> Iterator[tuple[str, int]]:
    """Yield patterns for these lines, shortest first, each with the index of its step."""
    gaps, kinds = template.gaps, template.kinds()
    rises = {
        index: _rises([whole(row[index]) for row in rows])
        for index, kind in enumerate(kinds)
        if kind == "whole"
        and not (_NOT_A_STEP.search(gaps[index]) or IDLE_LABEL.search(gaps[index]))
        and not _UNIT.match(gaps[index + 1])
    }
    step = max(rises, key=rises.__getitem__, default=None)
    if step is None or rises[step] < _MIN_LINES - 1:
        return
    parts = dict.fromkeys(range(len(kinds)), r"\S+")
    parts[step], used = r"(?P<step>\d[\d,]*)" if "," in rows[-1][step] else r"(?P<step>\d+)", [step]
    if gaps[step + 1].strip() in ("/", "of") and kinds[step + 1 : step + 2] == ["whole"]:
        parts[step + 1] = parts[step].replace("step", "total")
        used.append(step + 1)
    for index, kind in enumerate(kinds):
        if kind == "decimal" and _LOSS.search(gaps[index]):
            parts[index] = r"(?P<loss>[-+.\w]+)"
            used.append(index)
            break
    for first in (min(used), 0):
        # Only the words beside the numbers are quoted: the rest may be private, or may vary.
        pattern = _literal(" ".join(gaps[first].split(" ")[-3:])) if gaps[first] else r"^\s*"
        pattern += "".join(
            parts[index] + _literal(gaps[index + 1]) for index in range(first, max(used))
        )
        ending = _literal(gaps[max(used) + 1][:16].rstrip()) if len(used) == 1 else ""
        yield pattern + parts[max(used)] + ending, step


def _rises(values: list[int]) -> int:
    """Count how often a column rises. One that often falls, or is a Unix time, counts 0."""
    pairs = list(zip(values, values[1:]))
    up, down = sum(a < b for a, b in pairs), sum(a > b for a, b in pairs)
    return up if up > 3 * down and values[-1] < _MAX_STEP else 0


def _literal(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text).replace("'", ".").replace(" ", r"\s*")
