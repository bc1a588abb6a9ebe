"""Describe a Python interpreter: its version, its headers and its packages."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import HostError, ProbeFailed
from ..common.host_facts import EXTENSIONS, Interpreter
from .subprocesses import probe


def describe(python: Path, env: dict[str, str], timeout: float) -> Interpreter:
    with interpreter_must_run(python):
        facts: Interpreter = probe(python, env, timeout, "interpreter", "pip", "torch", *EXTENSIONS)
    return {**facts, "path": str(python)}


@contextmanager
def interpreter_must_run(python: Path) -> Iterator[None]:
    """Report a probe that fails inside as a fault of the job's interpreter."""
    try:
        yield
    except ProbeFailed as error:
        message = f"the job's interpreter {python} does not run: {error.message}"
        raise HostError(message, "repair it, or set another `python` in hosts.yaml") from None
