"""`${NAME}` and `${NAME:-default}`, filled in from the laptop's environment."""

import os
import re
from collections.abc import Iterable

from dflashctl.agent.common.errors import UsageError

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}|\$\{")


def check_references(text: str) -> str:
    if any(found[0] == "${" for found in _REFERENCE.finditer(text)):
        raise ValueError("write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
    return text


def expand(text: str, setting: str) -> str:
    def fill(found: re.Match[str]) -> str:
        name, default = found.groups()
        if name is None:
            return "${"
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise UsageError(
                f"{setting} needs the variable {name}, which is not set",
                f"export {name}=..., or make it optional in hosts.yaml: ${{{name}:-}}",
            )
        return os.environ[name]

    return _REFERENCE.sub(fill, text)


def secrets_in(texts: Iterable[str]) -> list[str]:
    """Return the values that these texts take from the environment."""
    names = {found[1] for text in texts for found in _REFERENCE.finditer(text) if found[1]}
    return [os.environ[name] for name in sorted(names) if os.environ.get(name)]
