"""Turn a log's error events into findings, root cause first, each with its next step."""

from __future__ import annotations

import re

from ..common.messages import Finding
from . import overflow
from .analyzer import LogAnalyzer
from .catalog.advice import specific_advice
from .error_events import ErrorEvent, died_at_shutdown, is_lasting
from .error_messages import first_part
from .failures import as_warning, failure_of, finding
from .prefilter import shape
from .signatures import SECONDARY

# The progress (`headway`) after which an error was survived, or is too old to be the cause.
_RECOVERED_AFTER = 2
_UNRELATED_AFTER = 8
# The job has recovered from an unknown exception that is further than this from the log's end.
_LINES_AFTER_A_FATAL_EXCEPTION = 50
# How many lines may follow a weak line: before the log ends, or before a launcher's report does.
_LINES_AFTER_LAST_WORDS = 2
_LINES_BEFORE_A_REPORT = 12
_EXCEPTION = re.compile(r"\w(?:Error|Exception)\b")
_SCHEDULER = re.compile(r"slurmstepd\b|\S*: error: \*\*\* (?:JOB|STEP) ")
_BAD_LOSSES = 5
_BAD_LOSSES_AT_THE_END = 2


def is_degraded(analyzer: LogAnalyzer) -> bool:
    """Whether the log proves that the job is broken, though it may still run."""
    headway, errors = analyzer.tracker.headway, analyzer.errors
    dead = any(e["thread"] and not died_at_shutdown(e, headway) for e in errors.found)
    return dead or bool(_divergence(analyzer, ended=False))


def open_errors(analyzer: LogAnalyzer, failed: bool = False) -> list[ErrorEvent]:
    """Return the errors that the job has not recovered from. `failed` says that it did fail."""
    headway = analyzer.tracker.headway
    errors = [
        e
        for e in analyzer.errors.found
        if failure_of(e).role != "warning" and not e.get("weak")
        if not died_at_shutdown(e, headway)
    ]
    last = [e for e in errors if headway - e["headway"] < _progress_that_disproves(e)]
    if analyzer.tracker.bad_losses:  # more lines with a NaN are no recovery from one
        last += [e for e in errors if e["id"] == "diverged" and e not in last]
    if not any(analyzer.lines - e["last_line"] < _LINES_AFTER_A_FATAL_EXCEPTION for e in last):
        last = [e for e in last if failure_of(e).specific]
    # When only consequences are left, their cause lies a little further back: other ranks go on
    # for a step or two, and a buffered stdout is written after the traceback.
    recent = [
        e
        for e in errors
        if _RECOVERED_AFTER <= headway - e["headway"] <= _UNRELATED_AFTER and not is_lasting(e)
    ]
    if (last or failed) and all(_is_secondary(e) or failure_of(e).role == "follows" for e in last):
        last += recent[-1:]
    if last:
        last += [e for e in recent if failure_of(e).role == "follows"]
    kept = set(map(id, last))
    return [e for e in errors if e["fatal"] or id(e) in kept]


def _progress_that_disproves(event: ErrorEvent) -> int:
    """A scheduler announces a kill, and the job then prints a few more lines before it dies."""
    return _UNRELATED_AFTER if _SCHEDULER.match(event["message"]) else _RECOVERED_AFTER


def diagnose(
    analyzer: LogAnalyzer, python: str = "python3", ended: bool = True, failed: bool = False
) -> list[Finding]:
    events = open_errors(analyzer, failed)
    causes = [e for e in events if not _is_secondary(e)]
    diverged = _divergence(analyzer, ended)
    if not causes and not diverged:
        causes = (_last_words(analyzer, events, failed) if ended else []) or events[:1]
    elif ended and not causes:  # the job may have said in its own words that it diverged
        causes = [e for e in _last_words(analyzer, events, failed) if e["id"] == "diverged"]
    elif ended and not any(event["message"] for event in causes):
        # The log ends inside a traceback, so only a complaint just before it can give the cause.
        causes = _weak_run(analyzer, causes[0]["line"], _LINES_AFTER_LAST_WORDS)[:1] + causes
    elif ended and all(event["id"] == "crashed" for event in causes):
        words = _weak_run(analyzer, causes[0]["line"], _LINES_AFTER_LAST_WORDS)
        named = [e for e in words if failure_of(e).role == "cause" and not failure_of(e).generic]
        causes = named[:1] + causes
    said_so = any(event["id"] == "diverged" for event in causes)
    errors = _fold(causes, python) + ([] if said_so else diverged)
    guessed = {_kind(event) for event in causes if event["guessed"]}
    threads = {event["thread"] for event in causes if event["guessed"]}
    for found in errors if len(guessed) > 1 else ():
        if found["thread"] in threads:
            found["advice"] += "; tracebacks are interleaved here, so check which thread had which"
    survived = [
        e
        for e in analyzer.errors.found
        if (is_lasting(e) and e not in events) or died_at_shutdown(e, analyzer.tracker.headway)
    ]
    warnings = list(map(as_warning, _fold(survived, python)))
    if analyzer.scanner.pattern_too_slow:
        warnings.append(finding("pattern-too-slow", "`progress_pattern` never finished on a line"))
    return _causes_first(errors) + warnings


def nan_loss(bad_losses: int, ended: bool) -> Finding | None:
    """Return the finding for so many NaN or infinite losses in a row, if they are enough."""
    if bad_losses >= (_BAD_LOSSES_AT_THE_END if ended else _BAD_LOSSES):
        return finding("diverged", "the loss is NaN or infinite, and has stayed so")
    return None


def _divergence(analyzer: LogAnalyzer, ended: bool) -> list[Finding]:
    tracker, streak = analyzer.tracker, analyzer.errors.overflows
    if found := nan_loss(tracker.bad_losses, ended):
        return [{**found, "line": tracker.first_bad_line}]
    if streak and overflow.is_endless(streak, tracker.headway):
        found = finding("diverged", f"every step overflows and is skipped: {streak['message']}")
        return [{**found, "line": streak["line"]}]
    return []


def _last_words(analyzer: LogAnalyzer, reports: list[ErrorEvent], failed: bool) -> list[ErrorEvent]:
    """Return the most telling of the weak lines that end the log, or that `reports` follow."""
    if not reports:
        words = _weak_run(analyzer, analyzer.lines, _LINES_AFTER_LAST_WORDS)
        words = [event for event in words if failed or not event.get("late")]
    elif reports[0]["id"] == "worker-died":
        words = _weak_run(analyzer, reports[0]["line"], _LINES_BEFORE_A_REPORT)
    else:
        return []
    # The finding on a command's exit code quotes such a line, and has better advice.
    if failed and not reports and not any(map(_is_secondary, words)):
        words = [event for event in words if _EXCEPTION.search(event["message"])]
    return sorted(words, key=lambda e: (failure_of(e).secondary, e["id"] == "fatal-error"))[:1]


def _weak_run(analyzer: LogAnalyzer, end: int, reach: int) -> list[ErrorEvent]:
    """Return the weak events since the last progress that lead up to the line `end`."""
    run: list[ErrorEvent] = []
    for event in reversed([e for e in analyzer.errors.found if e.get("weak") and e["line"] <= end]):
        reach = _LINES_BEFORE_A_REPORT if failure_of(event).secondary else reach
        survived = analyzer.tracker.headway - event["headway"] >= _RECOVERED_AFTER
        if survived or end - event["last_line"] > reach:
            break
        run.insert(0, event)
        end = event["line"] - 1
    return run


def _is_secondary(event: ErrorEvent) -> bool:
    failure = failure_of(event)
    if event["thread"] or failure.specific:
        return False
    return failure.secondary or bool(SECONDARY.search(first_part(event)))


def _causes_first(errors: list[Finding]) -> list[Finding]:
    """Sort errors in log order, but put likely consequences after all causes."""
    errors = sorted(errors, key=lambda found: found["line"] or 0)
    first = errors[0] if errors else None

    def follows(found: Finding) -> bool:
        failure = failure_of(found)
        return failure.role == "follows" or (not failure.specific and found is not first)

    return sorted(errors, key=follows)


def _fold(events: list[ErrorEvent], python: str) -> list[Finding]:
    """Return one finding for the events of each kind and thread."""
    folded: dict[object, Finding] = {}
    in_threads = {_kind(event) for event in events if event["thread"]}
    # A traceback that another one cut into, or that the log's end cut short, says nothing.
    told = any(event["message"] for event in events)
    for event in events:
        if not event["thread"] and (_kind(event) in in_threads or (told and not event["message"])):
            continue
        found = _finding(event, python)
        earlier = folded.setdefault((_kind(event), event["thread"]), found)
        if earlier is not found:
            if found["message"].startswith(earlier["message"]):
                earlier["message"] = found["message"]
            earlier["count"] += found["count"]
            earlier["ranks"] = sorted({*earlier["ranks"], *found["ranks"]})
    return list(folded.values())


def _kind(event: ErrorEvent) -> object:
    """Return what equal errors share: their id, or their message if the id says too little."""
    return event["id"] if failure_of(event).specific else shape(first_part(event))


def _finding(event: ErrorEvent, python: str) -> Finding:
    failure, message = failure_of(event), event["message"] or "a traceback that was cut short"
    kind = failure.id or "exception"
    if event["thread"] not in (None, "MainThread") and not failure.specific:
        kind = "thread-died"
    advice = specific_advice(failure.id, message, python) or failure.advice
    found = finding(kind, message, advice)
    found["line"], found["thread"] = event["line"], event["thread"]
    found["count"] = event["repeats"]
    found["ranks"] = [] if event["rank"] is None else [event["rank"]]
    return found
