"""Read `env_file`: lines of NAME=value on the host. Its values are secrets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from ..common.errors import DflashctlError, HostError, UsageError
from ..common.messages import JobEnv, Place
from ..common.secrets import learn
from .paths import host_path

Job = TypeVar("Job", bound=JobEnv)

_MAX_BYTES = 1_000_000
_LINE = re.compile(
    r"""[ \t]*(?:
        (?:export[ \t]+)?(?P<name>[A-Za-z_][A-Za-z0-9_]*)[ \t]*=
        (?:[ \t]*"(?P<double>(?:\\.|[^"\\\0])*)"
          |[ \t]*'(?P<single>[^'\0]*)'
          |(?![ \t]*["'])(?P<bare>(?:[^\n\0\#]|(?<![ \t])\#)*)
        )[ \t]*
    )?(?:\#[^\n]*)?(?:\n|\Z)
    |(?P<bad>[^\n]+)""",
    re.VERBOSE | re.DOTALL,
)


def read_env_file(path: Path) -> dict[str, str]:
    """Return the file's variables. An error never quotes the file."""
    text, variables = _read(path, "strict"), {}
    for position, name, value in _entries(text):
        if not name:
            number = text.count("\n", 0, position) + 1
            raise UsageError(
                f"line {number} of `env_file` {path} is not NAME=value",
                "write one variable on each line, and close its quotes",
            )
        variables[name] = value
    return variables


def with_env_file(job: Job, name: str | None, place: Place) -> Job:
    """Return the job with the file's variables, wherever `env` gives them no value."""
    variables = read_env_file(host_path(name, place)) if name else {}
    env = {**job["env"], **{n: v for n, v in variables.items() if not job["env"].get(n)}}
    secrets = [*job["secrets"], *filter(None, variables.values())]
    learn(secrets)
    return cast(Job, {**job, "env": env, "secrets": secrets})


def secrets_in(path: Path) -> list[str]:
    """Return all values, even superseded ones and those beside a bad line: a run may have them."""
    with suppress(DflashctlError):
        return [value for _, _, value in _entries(_read(path, "replace")) if value]
    return []


def _read(path: Path, errors: str) -> str:
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > _MAX_BYTES):
            raise UsageError(f"`env_file` {path} is not a file of at most 1 MB", "name another")
        return path.read_text("utf-8-sig", errors)
    except UnicodeDecodeError:
        raise UsageError(f"`env_file` {path} is not UTF-8 text", "save it as UTF-8") from None
    except OSError as error:
        raise HostError(
            f"cannot read `env_file` {path} on the host: {error.strerror}",
            "create it there with mode 600, or correct `env_file` in hosts.yaml",
        ) from None


def _entries(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield each variable's position, name and value. A bad line has no name and no value."""
    for line in _LINE.finditer(text):
        if line["name"] or line["bad"]:
            unescaped = re.sub(r'\\(["\\$`])', r"\1", line["double"] or "")
            value = unescaped or line["single"] or (line["bare"] or "").strip()
            yield line.start(), line["name"] or "", value
