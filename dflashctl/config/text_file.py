"""Text files as people save them."""

import codecs
from pathlib import Path

from dflashctl.agent.common.errors import UsageError

_MARKED = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_at_most(limit: int, path: Path, name: str, hint: str) -> bytes:
    """`name` and `hint` are for the errors."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}", hint) from None
    if len(data) > limit:
        raise UsageError(f"{name} is over {limit:,} bytes", "is it the right file?")
    return data


def wide_encoding(head: bytes) -> str | None:
    """PowerShell's `>` writes UTF-16."""
    if marked := next((name for mark, name in _MARKED.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[0:400:2], head[1:400:2]
    for name, letters, zeros in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if zeros.count(0) > 0.8 * len(zeros) and letters.count(0) < 0.1 * len(letters):
            return name
    return None
