"""A child process that is never waited for without a limit, since it may outlive SIGKILL."""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress
from subprocess import PIPE, STDOUT, Popen

from ..common.text import clean_bytes

_KEPT_BYTES = 1 << 20


class Child:
    def __init__(self, argv: list[str], env: dict[str, str] | None = None, stdin: bytes = b""):
        """Start the program. `stdin` has to fit in a pipe."""
        self._process = Popen(
            argv, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=env, start_new_session=True
        )
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            pipe.write(stdin)

    def finish(self, deadline: float) -> tuple[int | None, str]:
        """Return its exit code and output. At the deadline it is killed, and the code is None."""
        assert self._process.stdout
        data = b""
        with self._process.stdout as output:
            while time.monotonic() < deadline:
                ended = self._process.poll() is not None
                ready = select.select([output], [], [], 0 if ended else 0.05)[0]
                if ready and (chunk := output.read(1 << 16)):
                    data = (data + chunk)[-_KEPT_BYTES:]
                elif ended:
                    return self._process.returncode, clean_bytes(data)
                elif ready:
                    time.sleep(0.001)
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return None, ""
