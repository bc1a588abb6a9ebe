"""Build an error's message and id from its exceptions and the lines that continue them."""

from __future__ import annotations

import re
from typing import TypedDict

from .failures import IN_THE_LOG, failure_of
from .signatures import Named, classify, identify

_MAX_LENGTH = 800
# What goes before a cause is cut to this, so that a terminal shows the cause too.
_LEAD_LENGTH = 160
_EARLIER = "; it followed "
# Advice that torch adds to every error of a kind, and the frames of native code.
BOILERPLATE = (
    *("CUDA kernel errors might", "For debugging consider", "Compile with `TORCH", "Search for `"),
    *("Set TORCH", "from user code:", "Exception raised from", "frame #", "Last error:"),
    *("You can suppress this exception", "Device-side assertion tracking"),
)
WHAT = "what(): "  # it comes before the message of an uncaught C++ exception
_ORDER = {failure.id: number for number, failure in enumerate(IN_THE_LOG)}
_HAS_WORDS = re.compile(r"[^\W\d_]{2}")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)\b")


class _Optional(TypedDict, total=False):
    head: int  # the length of the message's first part, by which equal errors are told
    unsure: bool  # the id is a family's or a guess, which a later line may better


class Described(_Optional):
    id: str | None  # the failure's id, if it has one
    message: str


def excerpt(line: str, start: int) -> str:
    """Return the beginning of a line, and the text from a little before `start`."""
    if start > 2 * _LEAD_LENGTH:
        line = f"{line[: _LEAD_LENGTH // 2]} ... {line[start - _LEAD_LENGTH // 2 :]}"
    return line[:_MAX_LENGTH].strip()


def first_part(error: Described) -> str:
    return error["message"][: error.get("head")]


def describe(error: Described, exception: str) -> bool:
    """Record an exception, unless an earlier one of its chain is a known failure."""
    if _is_settled(error):
        return False
    earlier, named = error["message"].rpartition(_EARLIER)[2], classify(exception)
    message = excerpt(exception, named.start if named else 0)
    error["head"] = len(message)
    if earlier and earlier not in message and not (named and named.sure):
        message = f"{message[: _MAX_LENGTH // 2]}{_EARLIER}{earlier}"[:_MAX_LENGTH]
    error["message"] = message
    if named:
        error["id"], error["unsure"] = named.failure.id, not named.sure
    elif failure_of(error).secondary:
        error["id"] = None
    return True


def extend(error: Described, line: str) -> Named | None:
    """Add a later line of a message if it may hold the cause.

    Return the failure that it states instead, if that is not this error's.
    """
    line = line.strip()
    if not _HAS_WORDS.search(line) or line.startswith(BOILERPLATE):
        return None
    known = identify(line)
    if known and known.failure.id != error["id"] and _stands_apart(known, error, line):
        return known
    if _is_settled(error) or (failure_of(error).secondary and error["message"].endswith(":")):
        return None
    message, follows, earlier = error["message"].partition(_EARLIER)
    error.setdefault("head", len(message))
    named = classify(line)
    if named and _says_more(named, error):
        error["id"], error["unsure"] = named.failure.id, not named.sure
        message = _lead(message)
    elif _EXCEPTION.match(line):
        message = _lead(message)
    line = excerpt(line, named.start if named else 0)
    error["message"] = f"{message} {line}{follows}{earlier}"[:_MAX_LENGTH]
    error["head"] = min(error["head"], len(message))
    return None


def _is_settled(error: Described) -> bool:
    return bool(error["id"]) and failure_of(error).specific and not error.get("unsure")


def _says_more(named: Named, error: Described) -> bool:
    current = failure_of(error)
    if named.sure or not current.id or current.generic or current.role == "follows":
        return named.sure or not named.failure.secondary
    return named.failure.specific and _ORDER[named.failure.id] < _ORDER[current.id]


def _stands_apart(known: Named, error: Described, line: str) -> bool:
    """Whether a known failure right after an error is one of its own, such as a crash."""
    if known.failure.role == "warning" or _is_settled(error) or failure_of(error).secondary:
        return True
    belongs = error["message"].endswith(":") or WHAT in line
    belongs = belongs or (known.failure.from_peer and error["id"] == "nccl-error")
    return known.failure.role == "follows" and not belongs


def _lead(message: str) -> str:
    return message if len(message) <= _LEAD_LENGTH else f"{message[:_LEAD_LENGTH]} ..."
