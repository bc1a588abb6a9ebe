"""What a transport does: start a command on a machine, and copy a file to it."""

import logging
import os
import selectors
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Protocol

from dflashctl.agent.common.errors import HostError

_KEPT_ERRORS = 1 << 14
_POLL = 0.25
# False in background threads, where a password prompt would go unseen.
MAY_PROMPT = ContextVar("may_prompt", default=True)

_log = logging.getLogger(__name__)


class UploadFailed(HostError):
    """The file could not be staged on the machine, though commands run there."""


class Command(Protocol):
    """A running command, with binary stdin and stdout."""

    def read(self, size: int) -> bytes: ...

    def write(self, data: bytes) -> None: ...

    def finish(self, timeout: float) -> tuple[int | None, str]:
        """Close stdin and wait. Return the exit code, or None on timeout, and stderr's end."""

    def abandon(self) -> None:
        """Make a blocked `read` return, and a blocked `write` fail."""


class Transport(Protocol):
    def start(self, argv: list[str]) -> Command: ...

    def start_beside(self, argv: list[str]) -> Command:
        """Start a command on the connection that is open. It fails rather than log in again."""
        return self.start(argv)

    def upload(self, source: Path, destination: str) -> None: ...

    def explain(self, code: int | None, errors: str) -> HostError | None:
        """Return the error for a command that failed because of the transport itself."""
        return None

    def close(self) -> None:
        return None


def can_ask() -> bool:
    """Whether there is a terminal to ask for a password. As with ssh, it need not be stdin."""
    try:
        with open("CON" if sys.platform == "win32" else "/dev/tty", "rb"):
            return MAY_PROMPT.get()
    except OSError:
        return False


def trace(argv: list[str]) -> None:
    """Log a command line for -v. Command lines never contain secrets."""
    _log.debug("$ %s", shlex.join(argv))


class Drain:
    """Read stderr on a thread, since a full stderr pipe would block stdout."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._data = b""
        self._thread = threading.Thread(target=self._run, args=(read,), daemon=True)
        self._thread.start()

    def text(self, ended: bool) -> str:
        self._thread.join(1 if ended else 0)
        return self._data.decode(errors="replace")

    def _run(self, read: Callable[[int], bytes]) -> None:
        with suppress(OSError, ValueError):
            while chunk := read(4096):
                self._data = (self._data + chunk)[-_KEPT_ERRORS:]


class Subprocess:
    """A command on this machine. It gets pipes: `pct exec` would chown a file given as stdin."""

    def __init__(
        self,
        argv: list[str],
        shielded: bool = False,
        started: "subprocess.Popen[bytes] | None" = None,
    ) -> None:
        trace(argv)
        try:
            self._process = started or subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=shielded,
            )
        except OSError as error:
            raise HostError(
                f"cannot run {argv[0]} on this machine: {error.strerror}",
                "install it, or check `ssh`, `container` and `sudo` in hosts.yaml",
            ) from None
        assert self._process.stdin
        assert self._process.stdout
        assert self._process.stderr
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._errors = Drain(self._process.stderr.read)
        self._abandoned = False
        # Killing the process may not close its pipes: a frozen child or ssh's master has them too.
        if sys.platform != "win32":
            os.set_blocking(self._stdin.fileno(), False)
            os.set_blocking(self._stdout.fileno(), False)

    def read(self, size: int) -> bytes:
        while not self._abandoned:
            if (data := self._stdout.read(size)) is not None:
                return data
            _wait_for(self._stdout, selectors.EVENT_READ)
        self._stdout.close()  # so that an agent which starts later finds nobody to work for
        return b""

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            if self._abandoned:
                raise BrokenPipeError
            if written := self._stdin.write(view):
                view = view[written:]
            else:
                _wait_for(self._stdin, selectors.EVENT_WRITE)

    def finish(self, timeout: float) -> tuple[int | None, str]:
        self._stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        code = self._process.returncode
        return code, self._errors.text(ended=code is not None)

    def abandon(self) -> None:
        self._abandoned = True
        with suppress(PermissionError):  # under sudo
            self._process.kill()


def _wait_for(pipe: IO[bytes], event: int) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, event)
        selector.select(_POLL)


class Local(Transport):
    def start(self, argv: list[str]) -> Command:
        if sys.platform != "linux":
            raise HostError("jobs run on Linux only", "give this host an `ssh` in hosts.yaml")
        # Start a new session, so that Ctrl-C does not interrupt a launch halfway.
        return Subprocess(argv, shielded=True)

    def upload(self, source: Path, destination: str) -> None:
        try:
            shutil.copyfile(source, destination)
        except OSError as error:
            raise UploadFailed(str(error)) from None
