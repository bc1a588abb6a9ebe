"""What an interpreter is, and what it has."""

from __future__ import annotations

from pathlib import Path

from ..common.errors import HostError
from ..common.host_facts import EXTENSIONS, Interpreter
from .subprocesses import probe


def describe(python: Path, env: dict[str, str], timeout: float) -> Interpreter:
    answer, failure = probe(python, env, timeout, "interpreter", "pip", "torch", *EXTENSIONS)
    if failure:
        raise HostError(
            f"the job's interpreter {python} does not run: {failure['detail']}",
            "repair it, or set another `python` in hosts.yaml",
        )
    facts: Interpreter = answer
    facts["path"] = str(python)
    return facts
