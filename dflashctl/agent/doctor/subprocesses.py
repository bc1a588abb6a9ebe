"""Run a probe in a subprocess with a timeout, since it may crash or even outlive SIGKILL."""

from __future__ import annotations

import json
import pkgutil
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..common.errors import ProbeFailed
from ..common.text import duration
from ..system.child import Child

_ANSWER = "dflashctl-answer "
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def run(argv: list[str], env: dict[str, str] | None, timeout: float, stdin: bytes = b"") -> str:
    """Return the program's output, or raise ProbeFailed with the cause of its failure."""
    try:
        code, output = Child(argv, env, stdin).finish(time.monotonic() + timeout)
    except OSError as error:
        raise ProbeFailed(str(error.strerror)) from None
    if code is None:
        raise ProbeFailed(f"no answer in {duration(timeout)}", hung=True)
    if code < 0:
        raise ProbeFailed(f"it crashed ({signal.strsignal(-code)})")
    if code:
        lines = [line.strip() for line in output.splitlines() if line.strip()]
        relevant = [line for line in lines if "error" in line.lower()] or lines
        raise ProbeFailed(relevant[-1] if relevant else f"exit code {code}")
    return output


def probe(python: Path, env: dict[str, str], timeout: float, *arguments: str) -> Any:
    """Call a function of probes.py in this interpreter, with temporary compile caches."""
    source = pkgutil.get_data(__package__, "probes.py") or b""
    with ExitStack() as cleanup:
        with suppress(OSError):
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dflashctl-"))
            env = {**env, **dict.fromkeys(_CACHES, scratch)}
        env = {**env, "PYTHONDONTWRITEBYTECODE": "1"}
        output = run([str(python), "-", _ANSWER, *arguments], env, timeout, source)
    for line in output.splitlines():
        if line.startswith(_ANSWER):
            return json.loads(line[len(_ANSWER) :])
    raise ProbeFailed("it ended with no answer")
