"""Describe a Python interpreter: its version, its headers and its packages."""

from __future__ import annotations

from pathlib import Path

from ..common.errors import HostError, ProbeFailed
from ..common.host_facts import EXTENSIONS, Interpreter
from .subprocesses import probe


def describe(python: Path, env: dict[str, str], timeout: float) -> Interpreter:
    try:
        facts: Interpreter = probe(python, env, timeout, "interpreter", "pip", "torch", *EXTENSIONS)
    except ProbeFailed as error:
        raise HostError(
            f"the job's interpreter {python} does not run: {error.message}",
            "repair it, or set another `python` in hosts.yaml",
        ) from None
    return {**facts, "path": str(python)}
