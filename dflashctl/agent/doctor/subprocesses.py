"""Run a probe in a subprocess with a timeout, since it may crash or even outlive SIGKILL."""

from __future__ import annotations

import json
import os
import pkgutil
import select
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..common.errors import ProbeFailed
from ..common.text import clean_bytes, duration

_ANSWER = "dflashctl-answer "
_KEPT = 1 << 20
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def run(argv: list[str], env: dict[str, str], timeout: float, stdin: bytes = b"") -> str:
    """Return the program's output, or raise ProbeFailed. `stdin` has to fit in a pipe."""
    try:
        child = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise ProbeFailed(str(error.strerror)) from None
    assert child.stdin
    assert child.stdout
    with suppress(OSError), child.stdin:
        child.stdin.write(stdin)
    deadline, data = time.monotonic() + timeout, b""
    with child.stdout:
        while time.monotonic() < deadline:
            ended = child.poll() is not None
            ready = select.select([child.stdout], [], [], 0 if ended else 0.05)[0]
            if ready and (chunk := child.stdout.read(1 << 16)):
                data = (data + chunk)[-_KEPT:]
            elif ended:
                if child.returncode:
                    raise ProbeFailed(_cause(child.returncode, clean_bytes(data)))
                return clean_bytes(data)
            elif ready:
                time.sleep(0.005)
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    raise ProbeFailed(f"no answer in {duration(timeout)}", hung=True)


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


def _cause(code: int, output: str) -> str:
    if code < 0:
        return f"it crashed ({signal.strsignal(-code)})"
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    relevant = [line for line in lines if "error" in line.lower()] or lines
    return relevant[-1] if relevant else f"exit code {code}"
