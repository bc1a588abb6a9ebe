"""Mask the laptop's secrets in what the agent sends. `Host.request` applies this to every reply."""

from collections.abc import Sequence
from typing import Any

from dflashctl.agent.common.text import redact

# The values of these keys are names and fixed words that programs compare or send back. A secret
# can be an ordinary word, such as `failed` or a tag, and masking it there would corrupt them.
IDENTIFIER_KEYS = frozenset(
    {"run", "tag", "session", "release", "member", "cancelled", "cursor", "uuid", "question"}
    | {"log", "dir", "python", "package", "packages"}
    | {"state", "id", "severity", "source", "reason", "kind", "evidence"}
)


def redact_all(value: Any, secrets: Sequence[str]) -> Any:
    """Return a copy of a JSON value with the secrets masked in every string but identifiers."""
    if not secrets:
        return value
    if isinstance(value, str):
        return redact(value, secrets)
    if isinstance(value, list):
        return [redact_all(item, secrets) for item in value]
    if isinstance(value, dict):
        masked = {
            k: v if k in IDENTIFIER_KEYS else redact_all(v, secrets) for k, v in value.items()
        }
        if isinstance(metrics := value.get("metrics"), dict):  # its keys are the job's own text
            masked["metrics"] = {redact(name, secrets): one for name, one in metrics.items()}
        return masked
    return value
