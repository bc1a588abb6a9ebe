"""Read a growing log in bounded pieces of clean text."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..text import strip_controls

_CHUNK = 1 << 18
# A longer line is handed on in pieces.
_LONGEST_LINE = 1 << 16
_LINE = re.compile(r"([^\r\n]*)([\r\n])")


def split_lines(text: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is a frame of a bar: one that ends in a bare carriage return."""
    for line, end in _LINE.findall(text):
        if line or end == "\n":
            yield line, end == "\r"


class LogReader:
    """Follows the file that `locate` names, from the start again if it is truncated or replaced."""

    def __init__(self, locate: Callable[[], Path], offset: int = 0) -> None:
        self._locate = locate
        self._inode: int | None = None
        self.offset = offset  # of the first byte that was not handed on
        self.restarts = 0
        self._unfinished = b""

    def size(self) -> int:
        try:
            return self._locate().stat().st_size
        except FileNotFoundError:
            return 0

    def unfinished(self) -> str:
        """The last line, which has no end yet."""
        return _decode(self._unfinished).strip("\r")

    def read(self, final: bool = False) -> Iterator[str]:
        """Whole lines, up to the file's present end. `final` ends an unfinished one too."""
        path = self._locate()
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return
        with file:
            stat = os.fstat(file.fileno())
            replaced = self._inode not in (None, stat.st_ino)
            if replaced and path != self._locate():
                return  # a relaunch has just moved our log, and this one is the next run's
            if replaced or stat.st_size < self.offset:
                self.offset = 0
                self.restarts += 1
            self._inode = stat.st_ino
            self._unfinished = b""
            while data := os.pread(
                file.fileno(), min(_CHUNK, stat.st_size - self.offset), self.offset
            ):
                # A carriage return at the very end may be the first half of CRLF.
                whole = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
                if whole:
                    self.offset += whole
                    yield _decode(data[:whole])
                elif final or len(data) > _LONGEST_LINE:
                    self.offset += len(data)
                    yield _decode(data).rstrip("\r") + ("\n" if final else "\r")
                else:
                    self._unfinished = data
                    return


def _decode(data: bytes) -> str:
    return strip_controls(data.decode(errors="replace")).replace("\r\n", "\n").lstrip("\ufeff")
