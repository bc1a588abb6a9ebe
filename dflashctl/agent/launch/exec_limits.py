"""Refuse a command line and an environment that the kernel would not start a program with."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..common.errors import UsageError

# The supervisor adds a few variables, and puts the hook's folder in front of PYTHONPATH.
_ADDED_BYTES = 4096
_POINTER_BYTES = 8
_HINT = "put the value in a file, and pass the file's name"


def require_startable(texts: Mapping[str, str], env: Mapping[str, str]) -> None:
    """Check a program's arguments, by what the user calls them, and its variables."""
    if bad := [name for name in env if not name or "=" in name]:
        raise UsageError(f"{bad[0]!r} cannot be the name of a variable", "correct it in `env`")
    variables = {f"the variable {name}": f"{name}={value}" for name, value in env.items()}
    sizes = {what: _size(what, text) for what, text in {**texts, **variables}.items()}
    for what, size in sizes.items():
        limit = 32 * os.sysconf("SC_PAGE_SIZE") - 1
        limit -= _ADDED_BYTES if what == "the variable PYTHONPATH" else 0
        if size > limit:
            raise UsageError(f"{what} has {size:,} bytes, and Linux allows {limit:,}", _HINT)
    total = sum(size + 1 + _POINTER_BYTES for size in sizes.values())
    # The limit is a quarter of the stack's, and never over 6 MiB.
    if total > (limit := min(os.sysconf("SC_ARG_MAX"), 6 << 20) - 2 * _ADDED_BYTES):
        raise UsageError(
            f"the arguments and variables take {total:,} bytes, and the host allows {limit:,}",
            f"the largest is {max(sizes, key=sizes.__getitem__)}: {_HINT}",
        )


def _size(what: str, text: str) -> int:
    try:
        data = os.fsencode(text)
    except UnicodeEncodeError:
        raise UsageError(f"{what} is not valid Unicode", "correct it") from None
    if b"\0" in data:
        raise UsageError(f"{what} has a NUL character, which no program can be given", "remove it")
    return len(data)
