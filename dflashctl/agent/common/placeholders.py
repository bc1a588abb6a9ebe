"""Keep secrets out of a stored command and its arguments, and put them back to repeat it.

A placeholder is the start of the secret's hash between two NULs, which no argument can contain.
So a repeat gets the very same value, from the laptop or from `env_file`, or it is refused.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import TypeVar

from .errors import CheckFailed
from .messages import Program, RunSpec
from .requests import LaunchRequest
from .secrets import KNOWN, MASK, spans
from .text import redact

Stored = TypeVar("Stored", RunSpec, LaunchRequest)

_PLACEHOLDER = re.compile("\0[0-9a-f]*\0")


def without_secrets(launch: Stored, secrets: Sequence[str] = KNOWN) -> Stored:
    def hide(text: str) -> str:
        if not spans(text, secrets):
            return text
        for secret in sorted(secrets, key=len, reverse=True):
            if secret in text and spans(secret, [secret]):  # a short value is not masked
                text = text.replace(secret, _placeholder(secret))
        return redact(text, secrets, mask="\0\0")  # an escaped secret cannot be put back

    hidden = launch.copy()
    hidden["command"], hidden["args"] = hide(launch["command"]), [*map(hide, launch["args"])]
    return hidden


def with_secrets(request: LaunchRequest) -> LaunchRequest:
    def restore(text: str, where: str) -> str:
        if "\0" not in text:
            return text
        values = {_placeholder(secret): secret for secret in request["secrets"]}
        if any(found not in values for found in _PLACEHOLDER.findall(text)):
            raise CheckFailed(
                f"{where} ({_masked(text)}) held a secret, which was not stored, "
                "and no variable has that value now",
                "set the variable as it was, or launch with the arguments typed again",
            )
        return _PLACEHOLDER.sub(lambda found: values[found[0]], text)

    args = [restore(text, f"argument {n}") for n, text in enumerate(request["args"], 1)]
    return {**request, "command": restore(request["command"], "the command"), "args": args}


def program_of(spec: RunSpec | LaunchRequest | None) -> Program:
    """Return what a launch runs as people may see it, with `***` for each secret."""
    if not spec:
        return {"command": None, "args": [], "job": None, "variables": {}}
    variables = spec.get("variables", {})
    return {
        "command": _masked(spec["command"]) or None,
        "args": [*map(_masked, spec["args"])],
        "job": spec.get("job"),
        "variables": {name: MASK if value is None else value for name, value in variables.items()},
    }


def _placeholder(secret: str) -> str:
    return f"\0{hashlib.sha256(secret.encode(errors='surrogatepass')).hexdigest()[:8]}\0"


def _masked(text: str) -> str:
    return _PLACEHOLDER.sub(MASK, text)
