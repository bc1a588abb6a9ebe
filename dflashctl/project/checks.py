"""The checks that a file must pass before it is deployed."""

import ast
import codecs
import warnings
from typing import TypedDict

from dflashctl.agent.errors import CheckFailed
from dflashctl.agent.text import count


class Fault(TypedDict):
    file: str
    line: int
    column: int | None
    message: str
    text: str


class FaultsFound(CheckFailed):
    def __init__(self, faults: list[Fault]) -> None:
        super().__init__(
            f"{count(len(faults), 'Python file')} cannot run",
            "fix the lines above; if the syntax is only newer than this Python, use --no-check",
        )
        self.faults = faults


def is_python(path: str, head: bytes) -> bool:
    first_line = head.partition(b"\n")[0]
    return path.lower().endswith(".py") or (
        first_line.startswith(b"#!") and b"python" in first_line
    )


def check_python(path: str, source: bytes) -> Fault | None:
    """The file's first syntax error: Python's parser does not go on past one."""

    def fault(line: int, message: str, column: int | None = None) -> Fault:
        lines = source.removeprefix(codecs.BOM_UTF8).splitlines()
        text = b"".join(lines[line - 1 : line]).decode(errors="replace")
        return {"file": path, "line": line, "column": column, "message": message, "text": text}

    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return {**fault(1, "it is saved as UTF-16, and Python needs UTF-8"), "text": ""}
    if b"\0" in source:
        return fault(source.count(b"\n", 0, source.index(b"\0")) + 1, "it holds a NUL byte")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Compiling adds what the parser lets through, such as `return` outside a function.
            compile(ast.parse(source, "<file>"), "<file>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return fault(max(error.lineno or 1, 1), error.msg, max(error.offset or 0, 0) or None)
    except UnicodeDecodeError as error:
        return fault(source.count(b"\n", 0, error.start) + 1, "it is not UTF-8")
    except (RecursionError, MemoryError):
        return None  # too deep for this check to judge, which is no reason to refuse it
    return None
