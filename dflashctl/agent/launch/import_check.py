"""Warn of syntax and imports that would fail in the job's interpreter. It never refuses."""

from __future__ import annotations

import json
import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ..common.errors import HostError
from ..common.manifest import Manifest
from ..common.requests import LaunchRequest
from ..store.context import Context
from ..store.releases import Releases
from ..system.environment import find_interpreter

if TYPE_CHECKING:
    from .preflight import Plan

_TIMEOUT = 10
_MAX_WARNINGS = 8
_MAX_SCRIPT_BYTES = 1_000_000


def warn_of_syntax(context: Context, python: str, files: Manifest, checked_by: list[int]) -> None:
    """Warn of syntax errors if the job's Python is older than the one that checked the files."""
    with suppress(HostError):  # `launch` reports a missing interpreter
        path = find_interpreter(python, context.place)
        if not (os.path.samefile(path, sys.executable) and [*sys.version_info[:2]] >= checked_by):
            question = {"entries": sorted(files), "roots": None, "checked_by": checked_by}
            _ask(context, [str(path), "-I", "-S"], None, files, question)


def warn_of_imports(context: Context, request: LaunchRequest, plan: Plan) -> None:
    """Warn of syntax errors and missing modules in the files that the command reaches."""
    text = " ".join([request["command"], *request["args"]])
    named = list(_named_in(context, text, plan.files, set()))
    entries = [path for path in named if path.endswith(".py")]
    on_the_path = plan.env.get("PYTHONPATH", "").split(":")
    roots = ["", "src", *(os.path.dirname(path) for path in entries), *on_the_path]
    if entries:
        question = {
            "entries": entries,
            "roots": [os.path.normpath(root) for root in roots if not os.path.isabs(root)],
            "elsewhere": list(plan.links),
        }
        _ask(context, [str(plan.python)], plan.env, plan.files, question)


def _named_in(context: Context, text: str, files: Manifest, seen: set[str]) -> Iterator[str]:
    """Yield the release's files that a command line names, directly or through its scripts."""
    words = re.findall(r"[^\s\"';|&()<>=]+", re.sub(r"(?m)(^|\s)#.*", "", text))
    for module in re.findall(r"(?:^|\s)(?:-m|--module)\s+([\w.]+)", text):
        stem = module.replace(".", "/")
        words += [f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py"]
    for word in words:
        parts = word.split("/")  # with `copy_to`, /root/train.py is the release's train.py
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        path = next((tail for tail in (*tails, f"src/{word}") if tail in files), None)
        if path and path not in seen:
            seen.add(path)
            yield path
            if path.endswith(".sh") and files[path]["size"] < _MAX_SCRIPT_BYTES:
                script = Releases(context.workspace).content(files[path])
                yield from _named_in(context, script.read_text(errors="replace"), files, seen)


def _ask(
    context: Context, python: list[str], env: dict[str, str] | None, files: Manifest, asked: object
) -> None:
    hashes = {path: entry["sha256"] for path, entry in files.items()}
    question = [str(context.workspace.objects), hashes, asked]
    probe = pkgutil.get_data(__package__, "import_probe.py") or b""
    code = f"import sys;exec(sys.stdin.buffer.read({len(probe)}))"
    with suppress(OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        done = subprocess.run(
            [*python, "-B", "-c", code],
            input=probe + json.dumps(question).encode(),
            capture_output=True,
            env=env,
            cwd="/",
            timeout=_TIMEOUT,
        )
        warnings = json.loads(done.stdout.splitlines()[-1])
        for warning in warnings[:_MAX_WARNINGS]:
            context.notice(f"warning: {warning}")
        if warnings[_MAX_WARNINGS:]:
            context.notice(f"warning: and {len(warnings) - _MAX_WARNINGS:,} more like these")
