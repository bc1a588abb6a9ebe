"""This process's own stdin, stdout and terminal, as the laptop's end of a command on a host."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

from dflashctl.agent.common.messages import TerminalSize
from dflashctl.operations.exec import Streams


def on_a_terminal() -> bool:
    return sys.platform != "win32" and all(map(os.isatty, (0, 1, 2)))


class OwnStreams(Streams):
    """Pass bytes unchanged. On a terminal, also pass keys such as Ctrl-C, and resizes."""

    def __init__(self, tty: bool) -> None:
        if tty:
            utf8 = "utf" in sys.stdout.encoding.lower()
            self.terminal = {**_size(), "term": os.environ.get("TERM", ""), "utf8": utf8}

    def begin(self, stack: ExitStack, on_resize: Callable[[TerminalSize], None]) -> None:
        if not self.terminal:
            return
        import termios
        import tty

        def resized(*_: object) -> None:
            # Send from a thread, since this handler may have interrupted another send.
            threading.Thread(target=lambda: on_resize(_size()), daemon=True).start()

        stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        stack.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resized))
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _leave))
        tty.setraw(0, termios.TCSADRAIN)  # what was typed ahead is kept
        resized()

    def read(self, size: int) -> bytes:
        return os.read(0, size)

    def write(self, stream: int, data: bytes) -> None:
        file = (sys.stdout if stream == 1 else sys.stderr).buffer
        file.write(data)
        file.flush()


class Labelled(Streams):
    """The streams of one member of a group: no input, and its name before each output line."""

    _writing = threading.Lock()
    _MAX_LINE_LENGTH = 1 << 16

    def __init__(self, label: str) -> None:
        self._label, self._own = label.encode(), OwnStreams(tty=False)
        self._unfinished = {1: b"", 2: b""}

    def begin(self, stack: ExitStack, on_resize: Callable[[TerminalSize], None]) -> None:
        for stream in self._unfinished:
            stack.callback(self._finish, stream)

    def write(self, stream: int, data: bytes) -> None:
        *lines, self._unfinished[stream] = (self._unfinished[stream] + data).split(b"\n")
        with self._writing:
            self._own.write(stream, b"".join(self._label + line + b"\n" for line in lines))
        if len(self._unfinished[stream]) > self._MAX_LINE_LENGTH:
            self._finish(stream)

    def _finish(self, stream: int) -> None:
        if self._unfinished[stream]:
            self.write(stream, b"\n")


def _size() -> TerminalSize:
    columns, rows = os.get_terminal_size(1)
    return {"rows": rows or 24, "columns": columns or 80}


def _leave(number: int, _: object) -> None:
    """Exit by an exception, so that the terminal's mode is restored."""
    raise SystemExit(128 + number)
