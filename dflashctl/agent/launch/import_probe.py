"""A script for the job's interpreter: parse a release's files and follow their imports.

It imports none of the job's modules. It runs outside the agent's package, on a Python that may be
as old as 3.7.
"""

from __future__ import annotations

import ast
import importlib.util
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator

_SECONDS = 2.0  # the time limit, since a launch waits for this
_VERSION = ".".join(map(str, sys.version_info[:2]))


class Probe:
    def __init__(self, objects: str, hashes: dict[str, str]) -> None:
        self.objects, self.hashes = objects, hashes
        self.warnings: list[str] = []

    def parse(self, path: str) -> ast.Module | None:
        with open(os.path.join(self.objects, self.hashes[path]), "rb") as file:
            source = file.read()
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError) as error:
            line, reason = getattr(error, "lineno", 1), getattr(error, "msg", error)
            self.warnings.append(f"{path}:{line}: the job's Python {_VERSION} refuses it: {reason}")
        except (RecursionError, MemoryError):
            pass
        return None

    def follow(self, entries: list[str], roots: list[str], elsewhere: list[str]) -> None:
        known = {name.partition("/")[0] for name in elsewhere}
        # Any name in the release counts, since a script may add its own folders to sys.path.
        known |= {part.partition(".")[0] for path in self.hashes for part in path.split("/")}
        pending, seen, deadline = list(entries), set(entries), time.monotonic() + _SECONDS
        while pending and time.monotonic() < deadline:
            path = pending.pop(0)
            tree = self.parse(path)
            for node, certain in imports(tree.body if tree else [], True):
                for bases, name in targets(node, path, roots):
                    own = [file for file in files_of(bases, name) if file in self.hashes]
                    pending += [file for file in own if file not in seen]
                    seen.update(own)
                    top = name.partition(".")[0]
                    if certain and bases is roots and top not in known:
                        known.add(top)
                        self.look_for(top, f"{path}:{node.lineno}")

    def look_for(self, module: str, where: str) -> None:
        if module not in sys.modules and not importlib.util.find_spec(module):
            self.warnings.append(
                f"{where} imports {module}, which is neither in the release nor installed for "
                f"{sys.executable}"
            )


def imports(
    statements: list[ast.stmt], certain: bool, guarded: bool = True
) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
    """Yield each import, and whether it always runs when its file is imported.

    With `guarded` false, skip imports whose failure is caught and those for a type checker.
    """
    for node in statements:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield node, certain
        elif hasattr(node, "body") and (guarded or not is_guard(node)):
            for field in ("body", "orelse", "finalbody", "handlers"):
                yield from imports(getattr(node, field, []), False, guarded)


def is_guard(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return getattr(node.test, "id", getattr(node.test, "attr", "")) == "TYPE_CHECKING"
    caught = [ast.dump(one.type) if one.type else "" for one in getattr(node, "handlers", [])]
    return any(not kind or re.search("ImportError|ModuleNot|Exception'", kind) for kind in caught)


def targets(
    node: ast.Import | ast.ImportFrom, path: str, roots: list[str]
) -> Iterator[tuple[list[str], str]]:
    """Yield each dotted name that an import may load, with the folders to search for it."""
    bases, prefix = roots, ""
    if isinstance(node, ast.ImportFrom):
        prefix = node.module + "." if node.module else ""
        if node.level:
            bases = ["/".join(path.split("/")[: -node.level])]
    for alias in node.names:
        yield bases, prefix + alias.name


def files_of(bases: list[str], name: str) -> Iterator[str]:
    parts = name.split(".")
    for base in bases:
        for depth in range(1, len(parts) + 1):
            stem = os.path.normpath(os.path.join(base, *parts[:depth]))
            yield from (stem + ".py", stem + "/__init__.py")


def main() -> None:
    warnings.simplefilter("ignore")
    sys.path[:] = [folder for folder in sys.path if folder not in ("", "/")]
    objects, hashes, asked = json.loads(sys.stdin.buffer.read())
    probe = Probe(objects, hashes)
    if asked["roots"] is not None:
        probe.follow(asked["entries"], asked["roots"], asked["elsewhere"])
    elif [*sys.version_info[:2]] < asked["checked_by"]:
        for path in asked["entries"]:
            probe.parse(path)
    print("\n" + json.dumps(probe.warnings))


if __name__ == "__main__":
    main()
