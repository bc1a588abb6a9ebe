"""Turn a log's error events into findings, root cause first, each with its next step."""

from __future__ import annotations

import re
import shlex

from ..common.messages import Finding
from .analyzer import LogAnalyzer
from .error_events import ErrorEvent, is_lasting
from .failures import FAILURES, as_warning, failure_of, finding
from .prefilter import shape
from .signatures import SECONDARY

# The progress (`headway`) after which an error was survived, or is too old to be the cause.
_RECOVERED_AFTER = 2
_UNRELATED_AFTER = 8
# The job has recovered from an unknown exception that is further than this from the log's end.
_LINES_AFTER_A_FATAL_EXCEPTION = 50
_BAD_LOSSES = 5
_BAD_LOSSES_AT_THE_END = 2

_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")
# The package of each well-known module. No other is guessed, since it could be a stranger's.
_PACKAGES = {name: name for name in ("numpy", "safetensors", "torch", "transformers")} | {
    "yaml": "pyyaml"
}
_AMOUNT = r"(\d+(?:\.\d+)?) ([KMG]i)B"
_MIB = {"Ki": 1 / 1024, "Mi": 1, "Gi": 1024}
_NOTABLE_MIB = 1024


def is_degraded(analyzer: LogAnalyzer) -> bool:
    """Whether the log proves that the job is broken, though it may still run."""
    return analyzer.errors.has_dead_thread or analyzer.tracker.bad_losses >= _BAD_LOSSES


def open_errors(analyzer: LogAnalyzer, failed: bool = False) -> list[ErrorEvent]:
    """Return the errors that the job has not recovered from. `failed` says that it did fail."""
    errors = [e for e in analyzer.errors.found if failure_of(e).role != "warning"]

    def since(event: ErrorEvent) -> int:
        return analyzer.tracker.headway - event["headway"]

    last = [e for e in errors if since(e) < _RECOVERED_AFTER]
    if not any(analyzer.lines - e["last_line"] < _LINES_AFTER_A_FATAL_EXCEPTION for e in last):
        last = [e for e in last if e["id"]]
    # When only consequences are left, their cause lies a little further back: other ranks go on
    # for a step or two, and a buffered stdout is written after the traceback.
    recent = [
        e for e in errors if _RECOVERED_AFTER <= since(e) <= _UNRELATED_AFTER and not is_lasting(e)
    ]
    if (last or failed) and all(_is_secondary(e) or failure_of(e).role == "follows" for e in last):
        last += recent[-1:]
    if last:
        last += [e for e in recent if failure_of(e).role == "follows"]
    kept = set(map(id, last))
    return [e for e in errors if e["fatal"] or id(e) in kept]


def diagnose(
    analyzer: LogAnalyzer, python: str = "python3", ended: bool = True, failed: bool = False
) -> list[Finding]:
    events = open_errors(analyzer, failed)
    causes = [e for e in events if not _is_secondary(e)]
    errors = [_finding(event, python) for event in causes or events[:1]]
    guessed = [found for found, event in zip(errors, causes) if event["guessed"]]
    for found in guessed if len(set(map(_kind, guessed))) > 1 else ():
        found["advice"] += "; tracebacks are interleaved here, so check which thread had which"
    if analyzer.tracker.bad_losses >= (_BAD_LOSSES_AT_THE_END if ended else _BAD_LOSSES):
        diverged = finding("diverged", "the loss is NaN or infinite, and has stayed so")
        errors.append({**diverged, "line": analyzer.tracker.first_bad_line})
    lasting = [e for e in analyzer.errors.found if is_lasting(e) and e not in events]
    warnings = [as_warning(_finding(event, python)) for event in lasting]
    if analyzer.scanner.pattern_too_slow:
        warnings.append(finding("pattern-too-slow", "`progress_pattern` never finished on a line"))
    return _fold(_causes_first(errors) + warnings)


def _is_secondary(event: ErrorEvent) -> bool:
    message = event["message"]
    return not (event["id"] or event["thread"]) and bool(SECONDARY.search(message, shape(message)))


def _causes_first(errors: list[Finding]) -> list[Finding]:
    """Sort errors in log order, but put likely consequences after all causes."""
    errors = sorted(errors, key=lambda found: found["line"] or 0)
    first = errors[0] if errors else None

    def follows(found: Finding) -> bool:
        failure = failure_of(found)
        return failure.role == "follows" or (failure.generic and found is not first)

    return sorted(errors, key=follows)


def _fold(findings: list[Finding]) -> list[Finding]:
    """Merge the findings of one kind and thread. Unknown exceptions merge by their message."""
    folded: dict[object, Finding] = {}
    in_threads = {_kind(found) for found in findings if found["thread"]}
    for found in findings:
        if not found["thread"] and _kind(found) in in_threads:
            continue
        earlier = folded.setdefault((_kind(found), found["thread"]), found)
        if earlier is not found:
            earlier["count"] += found["count"]
            earlier["ranks"] = sorted({*earlier["ranks"], *found["ranks"]})
    return list(folded.values())


def _kind(found: Finding) -> object:
    return shape(found["message"]) if failure_of(found).generic else found["id"]


def _finding(event: ErrorEvent, python: str) -> Finding:
    unknown = "exception" if event["thread"] in (None, "MainThread") else "thread-died"
    kind = event["id"] if event["id"] in FAILURES else unknown
    message = event["message"] or "a traceback that was cut short"
    found = finding(kind or unknown, message, _specific_advice(event, python))
    found["line"], found["thread"] = event["line"], event["thread"]
    found["count"] = event["repeats"]
    found["ranks"] = [] if event["rank"] is None else [event["rank"]]
    return found


def _specific_advice(event: ErrorEvent, python: str) -> str | None:
    """Return advice for this particular message, if it allows better than the general one."""
    message = event["message"]
    if event["id"] == "cuda-oom":
        return _memory_advice(message)
    if event["id"] or not (missing := _MISSING_MODULE.search(message)):
        return None
    install = f"{shlex.quote(python)} -m pip install"
    if package := _PACKAGES.get(missing[1]):
        return f"install it on the host with: {install} {package}"
    return f"add it to `files` if it is yours, or else run on the host: {install} PACKAGE"


def _memory_advice(message: str) -> str | None:
    def amounts(pattern: str) -> list[float]:
        return [float(number) * _MIB[unit] for number, unit in re.findall(pattern, message)]

    processes = amounts(rf"Process \d+ has {_AMOUNT} memory in use")
    # In a container torch does not know its own pid, and lists itself among the others.
    if processes and "this process has" not in message:
        own = sum(amounts(rf"allocated memory {_AMOUNT} is allocated"))
        processes.remove(min(processes, key=lambda used: abs(used - own)))
    if sum(processes) >= _NOTABLE_MIB:
        return (
            f"other processes hold {sum(processes) / 1024:.1f} GiB of this GPU: "
            "find them with `dflashctl gpus`, and free it"
        )
    unused = sum(amounts(rf"{_AMOUNT} is reserved by PyTorch but unallocated"))
    if unused >= max([_NOTABLE_MIB, *amounts(rf"Tried to allocate {_AMOUNT}")]):
        return (
            f"{unused / 1024:.1f} GiB is reserved but unallocated: set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower the token budget"
        )
    return None
