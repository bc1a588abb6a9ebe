"""Checks of a Python file: its syntax, its undefined names, and what it imports."""

import ast
import builtins
import json
import re
import symtable
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dflashctl.agent.launch.import_probe import imports
from dflashctl.project.checks.faults import Fault, fault, line_at

_BUILTINS = {*dir(builtins), "__file__", "__path__", "__builtins__", "__annotations__"}
_MAKES_NAMES = re.compile(rb"\b(?:globals|locals|vars)\(\)\s*(?:\[[^\n]*\]\s*=[^=]|\.update\b)")
# Type parameters, `type`, `except*` and `except A, B`, f- and t-strings, x[*a], and lazy imports.
_MAY_BE_NEWER = re.compile(
    r"""\b(?:def|class) +\w+ *\[|^\s*(?:type|lazy) |\bexcept\b|\b(?i:r?[ft]r?)["']|[\[:,] *\*"""
)
_NOQA = re.compile(r"#\s*noqa(?!:)|#\s*noqa:.*F821", re.IGNORECASE)


class Import(NamedTuple):
    line: int
    level: int  # the count of leading dots
    name: str


def is_python(path: str, head: bytes) -> bool:
    first_line = head.partition(b"\n")[0]
    return path.lower().endswith(".py") or (
        first_line.startswith(b"#!") and b"python" in first_line
    )


def check_python(path: str, source: bytes) -> Fault | None:
    """Return the file's first syntax error, since Python's parser stops there."""

    def error(line: int, message: str, column: int | None = None) -> Fault:
        return fault("syntax", path, message, source, line, column, certain=True)

    if json.detect_encoding(source) in ("utf-16", "utf-32"):
        return {**error(1, "it is saved as UTF-16, and Python needs UTF-8"), "text": ""}
    if b"\0" in source:
        return error(line_at(source, source.index(b"\0")), "it contains a NUL byte")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Compiling adds what the parser lets through, such as `return` outside a function.
            compile(source, "<file>", "exec", dont_inherit=True)
    except SyntaxError as raised:
        found = error(max(raised.lineno or 1, 1), raised.msg, max(raised.offset or 0, 0) or None)
        if not _is_newer_syntax(source, found):
            return found
        laptop = "{}.{}".format(*sys.version_info)
        message = f"{raised.msg}: this needs a newer Python than {laptop}, which checked it"
        return {**found, "id": "newer-syntax", "severity": "warning", "message": message}
    except UnicodeDecodeError as raised:
        return error(line_at(source, raised.start), "it is not UTF-8")
    except (RecursionError, MemoryError):
        pass  # too deep for this check to judge, which is no reason to refuse it
    return None


def _is_newer_syntax(source: bytes, found: Fault) -> bool:
    """Whether LibCST's newer grammar accepts the file, and the line looks like new syntax."""
    if "f-string" not in found["message"] and not _MAY_BE_NEWER.search(found["text"]):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(source)
    except SyntaxError:
        import libcst

        with suppress(Exception):  # LibCST has no common base class for its errors
            libcst.parse_module(source)
            return True
    return False


def inspect_python(path: str, source: bytes) -> tuple[list[Fault], list[Import]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
            suspect = _has_unbound_name(source) and not _MAKES_NAMES.search(source)
        return _undefined_names(path, source, tree) if suspect else [], list(_imports(tree))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [], []


def _has_unbound_name(source: bytes) -> bool:
    """Quickly rule out undefined names with the symbol table, since pyflakes is slow."""
    top = symtable.symtable(source, "<file>", "exec")  # type: ignore[arg-type]
    used: set[str] = set()
    bound, pending = set(_BUILTINS), [top]
    while pending:
        table = pending.pop()
        pending += table.get_children()
        names = table.get_globals() if isinstance(table, symtable.Function) else None
        for name in table.get_identifiers() if names is None else names:
            symbol = table.lookup(name)
            if table is top or symbol.is_global():
                binds = symbol.is_assigned() or symbol.is_imported()
                (bound if binds else used).add(name)
    return bool(used - bound)


def _undefined_names(path: str, source: bytes, tree: ast.Module) -> list[Fault]:
    from pyflakes import checker, messages

    first: dict[str, Fault] = {}
    for message in sorted(checker.Checker(tree, path).messages, key=lambda one: one.lineno):
        if isinstance(message, messages.UndefinedName) and message.message_args[0] not in first:
            name = message.message_args[0]
            text = f"undefined name {name!r}"
            found = fault("undefined-name", path, text, source, message.lineno, message.col + 1)
            if not _NOQA.search(found["text"]):
                first[name] = found
    return list(first.values())


def _imports(tree: ast.Module) -> Iterator[Import]:
    for node, _ in imports(tree.body, True, guarded=False):
        origin = node.module if isinstance(node, ast.ImportFrom) else None
        for alias in node.names:
            name = f"{origin}.{alias.name}" if origin else alias.name
            yield Import(node.lineno, getattr(node, "level", 0), name)
