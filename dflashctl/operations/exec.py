"""`exec`, `shell` and `attach`: a command on the host, joined to streams here."""

import io
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import ExecuteKind, Terminal, TerminalSize
from dflashctl.agent.common.requests import ExecuteRequest
from dflashctl.host.connection import Host
from dflashctl.operations.job_env import job_env

_CHUNK = 1 << 18
_MAX_CHUNKS_IN_FLIGHT = 64


class Executed(TypedDict):
    exit_code: int
    stdout: bytes
    stderr: bytes


class Streams:
    """The laptop's end of a command. By default it has no terminal and gives no input."""

    terminal: Terminal | None = None

    def begin(self, stack: ExitStack, on_resize: Callable[[TerminalSize], None]) -> None:
        """Called once the command has started, when no password prompt can come any more."""

    def read(self, size: int) -> bytes:
        return b""

    def write(self, stream: int, data: bytes) -> None:
        """Take the command's output. Stream 1 is its stdout, and 2 its stderr."""


class Captured(Streams):
    def __init__(self, given: bytes) -> None:
        self.buffers = [io.BytesIO(given), io.BytesIO(), io.BytesIO()]

    def read(self, size: int) -> bytes:
        return self.buffers[0].read(size)

    def write(self, stream: int, data: bytes) -> None:
        self.buffers[stream].write(data)


def execute(
    host: Host,
    kind: ExecuteKind,
    tag: str | None,
    argv: Sequence[str],
    streams: Streams,
    read_only: bool,
) -> int:
    """Run the command, and return its exit code."""
    request: ExecuteRequest = {
        **job_env(host.config),
        "env_file": host.config.settings.env_file,
        "kind": kind,
        "tag": tag,
        "argv": list(argv),
        "terminal": streams.terminal,
        "read_only": read_only,
    }
    slots, ended = threading.Semaphore(_MAX_CHUNKS_IN_FLIGHT), threading.Event()
    codes: list[int] = []

    def send_input() -> None:
        with suppress(OSError):
            while slots.acquire() and (chunk := streams.read(_CHUNK)) and not ended.is_set():
                host.send(chunk)
        if not ended.is_set():
            host.send(b"")

    def on_start(_: None) -> None:
        streams.begin(stack, host.send)
        threading.Thread(target=send_input, daemon=True).start()

    def on_exit(code: int) -> None:
        codes.append(code)
        ended.set()
        slots.release()
        host.send(None)

    with ExitStack() as stack:
        stack.callback(ended.set)
        host.request(
            requests.EXEC,
            request,
            requests.COMMAND_STARTED.to(on_start),
            requests.BYTES.to(lambda data: streams.write(data[0], data[1:])),
            requests.INPUT_TAKEN.to(lambda _: slots.release()),
            requests.COMMAND_EXITED.to(on_exit),
        )
    return codes[0]
