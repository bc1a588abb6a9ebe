"""Findings as text for a terminal or a notification, with those of one kind merged."""

from __future__ import annotations

from typing import NamedTuple

from ..common.messages import Finding
from ..common.text import some
from .failures import failure_of

_MAX_MESSAGE_LENGTH = 300


class Paragraph(NamedTuple):
    """The text of one or more findings of the same kind."""

    severity: str
    title: str  # such as `drafter-1, drafter-2: fx-trace-race: `
    message: str
    advice: str


def paragraphs(findings: list[Finding]) -> list[Paragraph]:
    groups: dict[object, list[Finding]] = {}
    for found in findings:
        same_cause = found["thread"] and not failure_of(found).generic
        key = (found["id"], found["severity"], None if same_cause else found["message"])
        groups.setdefault(key, []).append(found)
    return [_paragraph(group) for group in groups.values()]


def _paragraph(group: list[Finding]) -> Paragraph:
    first, generic = group[0], failure_of(group[0]).generic
    threads = sorted(found["thread"] for found in group if found["thread"])
    ranks = sorted({rank for found in group for rank in found["ranks"]})
    who = some(threads, 8)
    if threads and generic:
        who = f"{'threads' if len(threads) > 1 else 'thread'} {who} died"
    if ranks:
        where = f"{'ranks' if len(ranks) > 1 else 'rank'} {some(list(map(str, ranks)), 8)}"
        who = f"{where}, {who}" if who else where
    names = [who, "" if generic else first["id"]]
    message = first["message"]
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[:_MAX_MESSAGE_LENGTH].rsplit(" ", 1)[0] + " ..."
    message += f" (log line {first['line']})" if first["line"] else ""
    title = "".join(f"{name}: " for name in names if name)
    return Paragraph(first["severity"], title, message, first["advice"])
