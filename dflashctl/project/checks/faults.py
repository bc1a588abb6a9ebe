"""The errors and warnings that the checks report."""

import codecs
from typing import Literal, TypedDict

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.text import count

MAX_TEXT_LENGTH = 1000


class Fault(TypedDict):
    id: str
    severity: Literal["error", "warning"]
    file: str
    line: int
    column: int | None
    message: str
    text: str


class FaultsFound(CheckFailed):
    def __init__(self, faults: list[Fault]) -> None:
        errors = [found for found in faults if found["severity"] == "error"]
        if not errors:
            message = f"--strict refuses {count(len(faults), 'warning')}"
        else:
            python = all(found["id"] == "syntax" for found in errors)
            message = f"{count(len(errors), 'Python file' if python else 'file')} cannot run"
        super().__init__(
            message,
            "fix the lines above; if a check is wrong, list the file under `unchecked` in "
            "hosts.yaml, or use --no-check",
        )
        self.faults = faults


def fault(
    kind: str,
    path: str,
    message: str,
    source: bytes = b"",
    line: int = 1,
    column: int | None = None,
    certain: bool = False,
) -> Fault:
    """Return a fault that quotes the given line of `source`."""
    lines = source.removeprefix(codecs.BOM_UTF8).splitlines()
    return {
        "id": kind,
        "severity": "error" if certain else "warning",
        "file": path,
        "line": line,
        "column": column,
        "message": message,
        "text": b"".join(lines[line - 1 : line]).decode(errors="replace")[:MAX_TEXT_LENGTH],
    }


def line_at(source: bytes, offset: int) -> int:
    return source.count(b"\n", 0, offset) + 1
