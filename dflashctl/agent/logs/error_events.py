"""Collect a log's error events: tracebacks, and lines that state a known failure.

Whether an event is an error depends on what follows it, which `diagnosis` decides. The fields of
`ErrorEvents` and `ErrorEvent` are stored in health.json.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from .failures import Failure, failure_of
from .prefilter import shape
from .signatures import HARMLESS_AFTER, HARMLESS_BEFORE, identify, is_quoted
from .tracebacks import Origin, Placement, Tracebacks, is_source, rank_of

MAX_THREADS = 100
_MAX_OTHER_EVENTS = 100
_MAX_MESSAGE_LENGTH = 800
_CONTEXT_LENGTH = 200
# How many lines a "harmless" marker reaches, and an exception's message may continue.
_NEARBY_LINES = 4
# A traceback that torch logs at warning level or below was caught.
_CAUGHT = re.compile(r"(?:\[rank\d+\]: ?)?[WIV]\d{4} \d\d:.{0,160}Traceback")
_WARNED = re.compile(r":\d+: [A-Z]\w{0,40}Warning: ")
# Only torch.distributed's hook for uncaught exceptions writes this.
_UNCAUGHT = re.compile(r"\[rank\d+\]: Traceback")


class ErrorEvent(TypedDict):
    id: str | None  # the failure's id, if it is a known one
    line: int
    last_line: int
    thread: str | None
    rank: int | None
    message: str
    serial: int | None  # the number of its traceback
    fatal: bool  # it counts whatever follows it
    guessed: bool  # its exception may belong to another thread
    headway: int  # the tracker's `headway` when it happened
    time: float | None
    repeats: int


class Moment(NamedTuple):
    line: int
    headway: int
    time: float | None


@dataclass
class ErrorEvents:
    found: list[ErrorEvent] = field(default_factory=list)
    excused_until: int = 0
    excused_serial: int | None = None

    @property
    def has_dead_thread(self) -> bool:
        return any(event["thread"] for event in self.found)

    def note(self, line: str, placement: Placement, tracebacks: Tracebacks, at: Moment) -> None:
        shaped, rank = shape(line), rank_of(line)
        for origin in placement.opens:
            self._open(origin, line, at)
        for origin, text in placement.exceptions:
            if event := self._of(origin):
                event["guessed"] = origin["overlaps"]
                self._explain(event, text, at)
        if placement.opens or placement.exceptions:
            return
        body = placement.body
        if not placement.inside or not is_source(body):
            if HARMLESS_BEFORE.search(body, shaped):
                self.excused_until = at.line + _NEARBY_LINES
                return
            if not tracebacks.open and HARMLESS_AFTER.search(body, shaped):
                self._drop_recent(at, rank)
                return
        latest = tracebacks.latest(rank)
        if placement.inside and not tracebacks.open and (event := self._of(latest)):
            event["last_line"] = at.line
        if not (known := identify(body)):
            return
        failure, start = known
        quoted, message = is_quoted(body, start), _excerpt(body, start)
        if failure.role in ("cause", "follows") and _WARNED.search(body, 0, start):
            return
        if failure.role == "warning":
            if not quoted and not (placement.inside and tracebacks.open):
                self._add(failure, message, rank, at)
        elif tracebacks.open and (placement.inside or not quoted):
            if not is_source(body) or body.lstrip().startswith("assert "):
                self._name_open(failure, message, tracebacks, at)
        elif tracebacks.gap is not None and tracebacks.gap <= _NEARBY_LINES and latest:
            self._go_on(latest, failure, message, quoted and not placement.inside, at)
        elif not quoted and at.line > self.excused_until:
            self._add(failure, message, rank, at)

    def _open(self, origin: Origin, line: str, at: Moment) -> None:
        thread = origin["thread"]
        fatal = bool(thread or _UNCAUGHT.search(line))
        if not fatal and (at.line <= self.excused_until or _CAUGHT.match(line)):
            self.excused_until, self.excused_serial = 0, origin["serial"]
            return
        if thread and sum(bool(event["thread"]) for event in self.found) >= MAX_THREADS:
            return
        event = new_event(None, "", origin["rank"], at)
        event["thread"], event["serial"], event["fatal"] = thread, origin["serial"], fatal
        self._keep(event)

    def _of(self, origin: Origin | None) -> ErrorEvent | None:
        serial = origin["serial"] if origin else -1
        return next((e for e in reversed(self.found) if e["serial"] == serial), None)

    def _explain(self, event: ErrorEvent, exception: str, at: Moment) -> None:
        """Record an exception. In a chain, the first known failure wins, or else the last."""
        event["last_line"], event["headway"] = at.line, at.headway
        if event["id"]:
            return
        known = identify(exception)
        if known and known[0].role != "warning":
            event["id"] = known[0].id
        event["message"] = _excerpt(exception, known[1] if known else 0)
        if not event["thread"]:
            event["line"] = at.line

    def _name_open(self, failure: Failure, message: str, among: Tracebacks, at: Moment) -> None:
        """Attribute a signature that appears amid unfinished tracebacks, as in an assert."""
        errors = [e for e in map(self._of, [*among.closed[-1:], *among.open]) if e]
        torn = (e for e in errors if not e["id"] and ": " not in e["message"].rstrip(": "))
        if event := next(torn, None):
            event["id"], event["message"] = failure.id, message
        elif errors:
            self._add(failure, message, None, at)

    def _go_on(
        self, origin: Origin, failure: Failure, message: str, quoted: bool, at: Moment
    ) -> None:
        """Treat a signature just after an unknown exception as the rest of its message."""
        event = self._of(origin)
        if quoted or origin["serial"] == self.excused_serial:
            return
        if event and not event["id"] and event["headway"] == at.headway:
            if failure.role != "follows":
                event["id"], event["message"] = failure.id, message
                return
        elif event and event["id"] == failure.id:
            return
        self._add(failure, message, origin["rank"], at)

    def _add(self, failure: Failure, message: str, rank: int | None, at: Moment) -> None:
        for event in self.found:
            same = (event["id"], event["rank"], event["serial"]) == (failure.id, rank, None)
            if same and (failure.lasting or event["headway"] == at.headway):
                event["repeats"] += 1
                event["last_line"], event["headway"] = at.line, at.headway
                return
        self._keep(new_event(failure.id, message, rank, at))

    def _keep(self, event: ErrorEvent) -> None:
        self.found.append(event)
        others = [e for e in self.found if not e["thread"] and not is_lasting(e)]
        if len(others) > _MAX_OTHER_EVENTS:
            # Drop one that the job survived, or one from the middle, keeping the first and last.
            passed = (e for e in others if e["headway"] < event["headway"] and not e["fatal"])
            self.found.remove(next(passed, others[_MAX_OTHER_EVENTS // 2]))

    def _drop_recent(self, at: Moment, rank: int | None) -> None:
        self.excused_until = 0
        self.found = [
            e
            for e in self.found
            if e["fatal"]
            or is_lasting(e)
            or e["rank"] != rank
            or at.line - e["last_line"] > _NEARBY_LINES
        ]


def is_lasting(event: ErrorEvent) -> bool:
    """Whether the event is still reported, as a warning, after the job has carried on."""
    return not event["serial"] and failure_of(event).lasting


def new_event(kind: str | None, message: str, rank: int | None, at: Moment) -> ErrorEvent:
    return {
        "id": kind,
        "line": at.line,
        "last_line": at.line,
        "thread": None,
        "rank": rank,
        "message": message,
        "serial": None,
        "fatal": False,
        "guessed": False,
        "headway": at.headway,
        "time": at.time,
        "repeats": 1,
    }


def _excerpt(line: str, start: int) -> str:
    """Return the text around a signature, without a progress bar on the same line."""
    bar_end = line.rfind("]", 0, start) + 1 if "%|" in line[:start] else 0
    return line[max(bar_end, start - _CONTEXT_LENGTH) :][:_MAX_MESSAGE_LENGTH].strip()
