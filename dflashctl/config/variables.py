"""`${NAME}`, `${NAME:-default}` and `--env NAME`, filled in from the laptop's environment."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from dflashctl.agent.common.errors import UsageError
from dflashctl.config.cache import JsonCache

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}|\$\{")
_PASSED: set[tuple[Path, str]] = set()  # by this process, in case the cache cannot be written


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


def pass_secrets(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Return those of these variables that are set. Later commands mask them, by their names."""
    found = {name: os.environ[name] for name in names if os.environ.get(name)}
    with JsonCache("secret names", str(root)) as cache:
        for name in found:
            cache.note(name, True)
            _PASSED.add((root, name))
    return found


def passed_secrets(root: Path) -> list[str]:
    """Return today's values of the variables that this project has passed with `--env NAME`."""
    names = {*JsonCache("secret names", str(root)).known, *(n for r, n in _PASSED if r == root)}
    return [os.environ[name] for name in sorted(names) if os.environ.get(name)]
