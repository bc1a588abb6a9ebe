"""From a log's troubles to findings: the first cause first, each with its next step."""

from __future__ import annotations

import re
import shlex

from ..common.messages import Finding
from .analyzer import Health
from .error_events import Trouble, is_lasting
from .failures import FAILURES
from .prefilter import shape
from .signatures import ECHO

# In units of headway: the job got past a trouble, or is so far past that no rank was just late.
_CARRIED_ON = 2
_LONG_PAST = 8
# An unknown exception further than this from the log's end is one that the job carried on from.
_LINES_AFTER_A_FATAL_EXCEPTION = 50
_BAD_LOSSES = 5
_BAD_LOSSES_AT_THE_END = 2

_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")
# Module: the package that has it. No other name is guessed: a guess could be a stranger's package.
_PACKAGES = {name: name for name in ("numpy", "safetensors", "torch", "transformers")} | {
    "yaml": "pyyaml"
}
_AMOUNT = r"(\d+(?:\.\d+)?) ([KMG]i)B"
_MIB = {"Ki": 1 / 1024, "Mi": 1, "Gi": 1024}
_NOTABLE_MIB = 1024


def finding(kind: str, message: str, advice: str | None = None) -> Finding:
    failure = FAILURES[kind]
    return {
        "id": kind,
        "severity": "warning" if failure.role == "warning" else "error",
        "line": None,
        "thread": None,
        "message": message,
        "advice": advice or failure.advice,
        "ranks": [],
        "count": 1,
    }


def as_warning(found: Finding) -> Finding:
    return {**found, "severity": "warning"}


def is_degraded(health: Health) -> bool:
    """Whether the log proves that the job is broken, though it may still run."""
    return health.troubles.has_dead_thread or health.pace.bad_losses >= _BAD_LOSSES


def open_troubles(health: Health, failed: bool = False) -> list[Trouble]:
    """Those that the job has not got past. `failed` says that something did end it."""
    troubles = [t for t in health.troubles.found if _role(t) != "warning"]

    def since(trouble: Trouble) -> int:
        return health.pace.headway - trouble["headway"]

    last = [t for t in troubles if since(t) < _CARRIED_ON]
    if not any(health.lines - t["last_line"] < _LINES_AFTER_A_FATAL_EXCEPTION for t in last):
        last = [t for t in last if t["id"]]
    # When only consequences are left, their cause lies a little further back: other ranks go on
    # for a step or two, and a buffered stdout is written after the traceback.
    recent = [t for t in troubles if _CARRIED_ON <= since(t) <= _LONG_PAST and not is_lasting(t)]
    if (last or failed) and all(_is_echo(t) or _role(t) == "follows" for t in last):
        last += recent[-1:]
    if last:
        last += [t for t in recent if _role(t) == "follows"]
    kept = set(map(id, last))
    return [t for t in troubles if t["fatal"] or id(t) in kept]


def diagnose(
    health: Health, python: str = "python3", ended: bool = True, failed: bool = False
) -> list[Finding]:
    troubles = open_troubles(health, failed)
    causes = [t for t in troubles if not _is_echo(t)]
    errors = [_finding(trouble, python) for trouble in causes or troubles[:1]]
    guessed = [found for found, trouble in zip(errors, causes) if trouble["guessed"]]
    for found in guessed if len(set(map(_kind, guessed))) > 1 else ():
        found["advice"] += "; tracebacks are interleaved here, so check which thread had which"
    if health.pace.bad_losses >= (_BAD_LOSSES_AT_THE_END if ended else _BAD_LOSSES):
        diverged = finding("diverged", "the loss is NaN or infinite, and has stayed so")
        errors.append({**diverged, "line": health.pace.first_bad_line})
    lasting = [t for t in health.troubles.found if is_lasting(t) and t not in troubles]
    warnings = [as_warning(_finding(trouble, python)) for trouble in lasting]
    if health.pattern_too_slow:
        warnings.append(finding("pattern-too-slow", "`progress_pattern` never finished on a line"))
    return _fold(_causes_first(errors) + warnings)


def _role(trouble: Trouble) -> str:
    failure = FAILURES.get(trouble["id"] or "")
    return failure.role if failure else "cause"


def _is_echo(trouble: Trouble) -> bool:
    message = trouble["message"]
    return not (trouble["id"] or trouble["thread"]) and bool(ECHO.search(message, shape(message)))


def _causes_first(errors: list[Finding]) -> list[Finding]:
    """In the log's order, but what usually follows from another error goes after all that don't."""
    errors = sorted(errors, key=lambda found: found["line"] or 0)
    first = errors[0] if errors else None

    def follows(found: Finding) -> bool:
        unknown = found["id"] in ("exception", "thread-died")
        return FAILURES[found["id"]].role == "follows" or (unknown and found is not first)

    return sorted(errors, key=follows)


def _fold(findings: list[Finding]) -> list[Finding]:
    """One for each failure and thread. An unknown exception is known by its message."""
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
    return shape(found["message"]) if found["id"] in ("exception", "thread-died") else found["id"]


def _finding(trouble: Trouble, python: str) -> Finding:
    unknown = "exception" if trouble["thread"] in (None, "MainThread") else "thread-died"
    kind = trouble["id"] if trouble["id"] in FAILURES else unknown
    message = trouble["message"] or "a traceback that was cut short"
    found = finding(kind or unknown, message, _closer_advice(trouble, python))
    found["line"], found["thread"] = trouble["line"], trouble["thread"]
    found["count"] = trouble["repeats"]
    found["ranks"] = [] if trouble["rank"] is None else [trouble["rank"]]
    return found


def _closer_advice(trouble: Trouble, python: str) -> str | None:
    """Where the message itself says which of the next steps applies."""
    message = trouble["message"]
    if trouble["id"] == "cuda-oom":
        return _memory_advice(message)
    if trouble["id"] or not (missing := _MISSING_MODULE.search(message)):
        return None
    install = f"{shlex.quote(python)} -m pip install"
    if package := _PACKAGES.get(missing[1]):
        return f"install it on the host with: {install} {package}"
    return f"add it to `files` if it is yours; else, on the host: {install} PACKAGE"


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
            f"other processes hold {sum(processes) / 1024:.1f} GiB of this card: "
            "find them with `dflashctl gpus`, and free it"
        )
    unused = sum(amounts(rf"{_AMOUNT} is reserved by PyTorch but unallocated"))
    if unused >= max([_NOTABLE_MIB, *amounts(rf"Tried to allocate {_AMOUNT}")]):
        return (
            f"{unused / 1024:.1f} GiB is reserved but unallocated: set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower the token budget"
        )
    return None
