"""A command on a real pty, as its controlling terminal."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
from contextlib import suppress

from tests.rig.waiting import wait_for


class Terminal:
    def __init__(self, argv, cwd, env, columns):
        self._master, slave = pty.openpty()
        self.resize(40, columns)
        self._process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", *argv],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            cwd=cwd,
            env={**env, "TERM": "xterm-256color", "COLUMNS": str(columns)},
        )
        os.close(slave)
        self._seen = b""

    @property
    def text(self):
        with suppress(OSError):  # EIO, once the command has gone
            while select.select([self._master], [], [], 0)[0]:
                self._seen += os.read(self._master, 1 << 16)
        return self._seen.decode(errors="replace")

    def expect(self, text):
        try:
            wait_for(lambda: text in self.text)
        except AssertionError:
            raise AssertionError(f"no {text!r} in {self.text[-2000:]!r}") from None

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def echoes(self):
        """False in raw mode."""
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def finish(self):
        wait_for(lambda: self.text and self._process.poll() is not None)
        return self._process.returncode
