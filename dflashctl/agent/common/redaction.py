"""Mask the secrets in a whole message. `Context.send` applies this to all that the agent sends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from .secrets import KNOWN
from .text import redact

# The values of these keys are names and fixed words that programs compare or send back. A secret
# can be an ordinary word, such as `failed` or a tag, and masking it there would corrupt them.
IDENTIFIER_KEYS = frozenset(
    {"run", "tag", "session", "release", "member", "cancelled", "cursor", "uuid", "question"}
    | {"log", "dir", "python", "package", "packages"}
    | {"state", "id", "severity", "source", "reason", "kind", "evidence", "event"}
)


class Masking(TypedDict):
    """What the agent is to mask. Every request carries it, and it is never stored."""

    secrets: list[str]
    env_file: str | None  # its values are secrets too, and they stay on the host
    verbatim: bool  # see `Request`


def redact_all(value: Any, secrets: Sequence[str] = KNOWN) -> Any:
    """Return a copy of a JSON value with the secrets masked in every string but identifiers."""
    if not secrets:
        return value
    if isinstance(value, str):
        return redact(value, secrets)
    if isinstance(value, (list, tuple)):
        return [redact_all(item, secrets) for item in value]
    if isinstance(value, dict):
        masked = {
            k: v if k in IDENTIFIER_KEYS else redact_all(v, secrets) for k, v in value.items()
        }
        if isinstance(metrics := value.get("metrics"), dict):  # its keys are the job's own text
            masked["metrics"] = {redact(name, secrets): one for name, one in metrics.items()}
        return masked
    return value
