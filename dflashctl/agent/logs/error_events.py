"""Collect a log's error events: tracebacks, known failures, and lines that may be last words.

Whether an event is an error depends on what follows it, which `diagnosis` decides. The fields of
`ErrorEvents` and `ErrorEvent` are stored in health.json.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from . import floods, overflow
from .catalog.exits import read_exit
from .error_messages import Described, describe, excerpt, extend
from .failures import failure_of
from .quotes import is_quoted
from .signatures import (
    AT_SHUTDOWN,
    HARMLESS_AFTER,
    HARMLESS_BEFORE,
    TRAINING_ENDED,
    Named,
    classify,
    fatal_form,
    identify,
    without_bar,
)
from .tracebacks import Origin, Placement, Tracebacks, is_source

# As many dead threads are kept, and as many tracebacks of dead ranks.
MAX_THREADS = 100
# Other events are cut down to this many whenever as many have been added.
_KEPT_EVENTS = 40
# How many lines a "harmless" marker reaches, and an exception's message may continue.
_NEARBY_LINES = 4
# A traceback that torch logs at warning level or below was caught.
_CAUGHT = re.compile(r"(?:\[rank\d+\]: ?)?[WIV]\d{4} \d\d:.{0,160}Traceback")
_WARNED = re.compile(r":\d+: [A-Z]\w{0,40}Warning: ")
# Only torch.distributed's hook for uncaught exceptions writes this.
_UNCAUGHT = re.compile(r"\[rank\d+\]: Traceback")


class _Flags(TypedDict, total=False):
    weak: bool  # healthy jobs print such a line too, so it counts only as the end of a log
    late: bool  # the training was over when it happened


class ErrorEvent(Described, _Flags):
    line: int
    last_line: int
    thread: str | None
    rank: int | None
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
    finished: bool = False  # the job has reached the total that it stated


@dataclass
class ErrorEvents:
    found: list[ErrorEvent] = field(default_factory=list)
    excused_until: int = 0
    excused_serial: int | None = None
    added: int = 0
    lines_noted: int = 0
    flooded_at: int | None = None  # the line at which the errors became a flood
    ended_at: int | None = None  # the `headway` at which the job said that its training is over
    overflows: overflow.Overflows | None = None

    def has_room_for_a_death(self, of_a_thread: bool) -> bool:
        deaths = (e for e in self.found if e["fatal"] and bool(e["thread"]) == of_a_thread)
        return sum(1 for _ in deaths) < MAX_THREADS

    def forget_before(self, line: int) -> None:
        """Drop the events of a flood up to this line, if the job may have caught them."""
        if (start := self.flooded_at) is not None:
            self.found = [
                e
                for e in self.found
                if not start < e["line"] <= line or e["fatal"] or is_lasting(e)
            ]

    def note(self, line: str, placement: Placement, tracebacks: Tracebacks, at: Moment) -> None:
        self.lines_noted += 1
        if self.lines_noted == floods.FLOOD_LINES:
            self.flooded_at = at.line
        for origin in placement.opens:
            self._open(origin, line, placement.quoted, at)
        for origin, text in placement.exceptions:
            if event := self._of(origin):
                self._explain(event, origin, text, at)
        if placement.opens or placement.exceptions:
            return
        body = without_bar(placement.body)
        is_code = placement.inside and is_source(body)
        if is_code and tracebacks.open and not body.lstrip().startswith("assert "):
            return
        if not is_code and self._is_a_marker(body, placement.rank, tracebacks, at):
            return
        if placement.inside and not tracebacks.open:
            self._go_on(tracebacks.latest(placement.rank), body, placement, at)
        elif known := identify(body):
            self._note_known(known, body, placement, tracebacks, at)
        elif not tracebacks.open and at.line > self.excused_until:
            self._note_last_words(body, placement.rank, tracebacks, at)

    def _is_a_marker(self, body: str, rank: int | None, among: Tracebacks, at: Moment) -> bool:
        """Act on a line that says something of the errors around it."""
        if not among.open and HARMLESS_AFTER.search(body):
            self._drop_recent(at, rank)
            return True
        if HARMLESS_BEFORE.search(body):
            self.excused_until = at.line + _NEARBY_LINES
            return True
        if TRAINING_ENDED.search(body):
            self.ended_at = at.headway
        self.overflows = overflow.after_line(self.overflows, body, at.line, at.headway)
        return False

    def _open(self, origin: Origin, line: str, quoted: bool, at: Moment) -> None:
        thread = origin["thread"]
        fatal = bool(thread or (origin["rank"] is not None and _UNCAUGHT.search(line)))
        if not fatal and (at.line <= self.excused_until or _CAUGHT.match(line)):
            self.excused_until, self.excused_serial = 0, origin["serial"]
            return
        if fatal and not quoted and not self.has_room_for_a_death(bool(thread)):
            return
        event = new_event(None, "", origin["rank"], at)
        event["thread"], event["serial"] = thread, origin["serial"]
        event["line"], event["fatal"] = origin.get("line", at.line), fatal and not quoted
        self._keep(event, at)

    def _of(self, origin: Origin | None) -> ErrorEvent | None:
        serial = origin["serial"] if origin else -1
        for event in reversed(self.found) if serial != self.excused_serial else ():
            if event["serial"] == serial:
                return event
        return None

    def _explain(self, event: ErrorEvent, origin: Origin, exception: str, at: Moment) -> None:
        event["last_line"], event["headway"] = at.line, at.headway
        event["guessed"], event["weak"] = origin["overlaps"], False
        if describe(event, exception) and not event["thread"]:
            event["line"] = at.line

    def _go_on(self, origin: Origin | None, body: str, placement: Placement, at: Moment) -> None:
        """Read a later line of an exception's message."""
        if not (event := self._of(origin)):
            return
        event["last_line"] = at.line
        if not placement.in_frames and (other := extend(event, body)):
            self._add(other, body, placement.rank, at)
        if event.get("weak") and not event.get("unsure", True):
            event["weak"] = False

    def _note_known(
        self, known: Named, body: str, placement: Placement, among: Tracebacks, at: Moment
    ) -> None:
        failure, rank = known.failure, placement.rank
        if failure.role in ("cause", "follows") and _WARNED.search(body, 0, known.start):
            return
        if not placement.inside and is_quoted(body, known.start):
            return
        latest = among.latest(rank) if (among.gap or 0) <= _NEARBY_LINES else None
        if failure.role == "warning":
            if not placement.inside:
                self._add(known, body, rank, at)
        elif among.open:
            self._name_open(known, body, among, at)
        elif latest and not latest.get("lone"):
            self._follow(latest, known, body, at)
        elif at.line > self.excused_until:
            self._add(known, body, rank, at)

    def _name_open(self, known: Named, body: str, among: Tracebacks, at: Moment) -> None:
        """Attribute a signature that appears amid unfinished tracebacks, as in an assert."""
        errors = [e for e in map(self._of, [*among.closed[-1:], *among.open]) if e]
        torn = (e for e in errors if not e["id"] and ": " not in e["message"].rstrip(": "))
        if event := next(torn, None):
            event["id"], event["message"] = known.failure.id, excerpt(body, known.start)
        elif errors:
            self._add(known, body, None, at)

    def _follow(self, origin: Origin, known: Named, body: str, at: Moment) -> None:
        """Treat a signature just after a vague exception as the rest of its message."""
        if origin["serial"] == self.excused_serial:
            return
        event = self._of(origin)
        if event and event["headway"] == at.headway and not extend(event, body):
            return
        self._add(known, body, origin["rank"], at)

    def _note_last_words(self, body: str, rank: int | None, among: Tracebacks, at: Moment) -> None:
        """Record a line that has the form of a fatal one, or reports an exit code."""
        form, start = fatal_form(body) or (None, 0)
        if ending := read_exit(body):
            event = new_event(ending.kind, excerpt(body, ending.start), rank, at)
            event["weak"], start = True, ending.start
        elif form:
            named = classify(body) if form.naming != "never" else None
            if form.naming == "required" and not named:
                return
            kind = named.failure.id if named else form.kind or "fatal-error"
            event = new_event(kind, excerpt(body, named.start if named else start), rank, at)
            event["weak"], event["unsure"] = form.weak, form.naming != "never"
        else:
            return
        # A form may begin with the colon that ends a sample's label.
        if not is_quoted(body, start + 1):
            event["serial"] = among.follow_lone_message(rank, body)
            self._keep(event, at)

    def _add(self, known: Named, body: str, rank: int | None, at: Moment) -> None:
        failure = known.failure
        # A job can print any rank, so their number needs a limit.
        if failure.lasting and sum(map(is_lasting, self.found)) >= _KEPT_EVENTS:
            rank = None
        recent = self.found[-_NEARBY_LINES:] if self.flooded_at is None else []
        for event in self.found if failure.lasting else recent:
            same = event["id"] == failure.id and event["rank"] == rank and not event["serial"]
            if (
                same
                and not event.get("weak")
                and (failure.lasting or event["headway"] == at.headway)
            ):
                event["repeats"] += 1
                event["last_line"], event["headway"] = at.line, at.headway
                return
        self._keep(new_event(failure.id, excerpt(body, known.start), rank, at), at)

    def _keep(self, event: ErrorEvent, at: Moment) -> None:
        event["late"] = at.finished or self.ended_at == at.headway
        self.found.append(event)
        self.added += 1
        if self.added % _KEPT_EVENTS == 0:
            self.forget_before(at.line - floods.WINDOW)
            if self.flooded_at is None:
                self._thin_out()

    def _thin_out(self) -> None:
        """Keep dead threads and the latest events, and then the first of those that still count."""
        others = [event for event in self.found if not event["thread"]]
        older = others[: -_KEPT_EVENTS // 2]
        older.sort(
            key=lambda e: (not (e["fatal"] or is_lasting(e)), bool(e.get("weak")), -e["headway"])
        )
        dropped = set(map(id, older[_KEPT_EVENTS:]))
        self.found = [event for event in self.found if id(event) not in dropped]

    def _drop_recent(self, at: Moment, rank: int | None) -> None:
        self.excused_until = 0
        self.found[-2 * _NEARBY_LINES :] = [
            e
            for e in self.found[-2 * _NEARBY_LINES :]
            if at.line - e["last_line"] > _NEARBY_LINES
            or e["fatal"]
            or e["rank"] != rank
            or is_lasting(e)
        ]


def is_lasting(event: ErrorEvent) -> bool:
    """Whether the event is still reported, as a warning, after the job has carried on."""
    return not event["serial"] and not event.get("weak") and failure_of(event).lasting


def died_at_shutdown(event: ErrorEvent, headway: int) -> bool:
    """Whether this is a thread that died only because the finished job ended under it."""
    after_the_end = event["thread"] and event.get("late") and headway - event["headway"] <= 1
    return bool(after_the_end and AT_SHUTDOWN.search(event["message"]))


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
