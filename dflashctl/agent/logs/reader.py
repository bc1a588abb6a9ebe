"""Read a growing log in bounded pieces of clean text."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from ..common.secrets import KNOWN, REACH, mask_half, spans
from ..common.text import clean_bytes, redact

# The supervisor writes this line before each restart. Errors before it no longer count.
RESTART_LINE = "dflashctl: restart "
CHUNK = 1 << 18
# A longer line is returned in pieces.
_MAX_LINE_LENGTH = 1 << 16
_MARKED_BYTES = 256
LINE = re.compile(r"([^\r\n]*)([\r\n])")


def split_lines(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether it is a progress bar's frame (it ends in a bare CR)."""
    for line, end in LINE.findall(text):
        if line or end == "\n":
            yield line, end == "\r"


def pieces_of(chunks: Iterable[bytes], secrets: Sequence[str] = KNOWN) -> Iterator[str]:
    """Cut a whole stream into pieces of text, as a `LogReader` would."""
    data = b""
    for chunk in chunks:
        data += chunk
        used, text = _cut(data, False, secrets)
        data = data[used:]
        yield text
    while data:
        used, text = _cut(data, True, secrets)
        data = data[used:]
        yield text


def masked_bytes(file: IO[bytes], secrets: Sequence[str] = KNOWN) -> Iterator[bytes]:
    """Yield what a file holds now, byte for byte but for its secrets, in pieces of whole lines."""
    left, data = os.fstat(file.fileno()).st_size, b""
    while left:
        chunk = file.read(min(CHUNK, left))
        left, data = left - len(chunk) if chunk else 0, data + chunk
        used = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if left else len(data)
        if not used and len(data) > _MAX_LINE_LENGTH:
            used = _outside_secrets(data, len(data) - _MAX_LINE_LENGTH // 2, secrets)
        piece, data = data[:used], data[used:]
        if secrets:
            text = redact(piece.decode(errors="surrogateescape"), secrets)
            piece = (text if left else mask_half(text, secrets)).encode(errors="surrogateescape")
            # Colour codes may split a secret, and only then do they have to go.
            if b"\x1b" in piece and spans(clean := clean_bytes(piece), secrets):
                piece = redact(clean, secrets).encode()
        if piece:
            yield piece


class LogReader:
    """Follows the file that `locate` names, from the start again if it is truncated or replaced.

    `mark` is a checksum of the bytes before `offset`. A size or an inode would miss a log that was
    emptied and has grown back.
    """

    def __init__(
        self, locate: Callable[[], Path], offset: int = 0, mark: int | None = None
    ) -> None:
        self._locate = locate
        self.offset = offset  # the first byte that has not been returned yet
        self.mark = mark
        self.restarts = 0
        self.modified = 0.0
        self._unfinished = b""

    def size(self) -> int:
        try:
            return self._locate().stat().st_size
        except FileNotFoundError:
            return 0

    def unfinished(self) -> str:
        """Return the last line if it has no line end yet."""
        return mask_half(_decode(self._unfinished).strip("\r"))

    def read(self, final: bool = False, end: int | None = None) -> Iterator[str]:
        """Yield whole lines up to `end` or the file's end. `final` adds an unfinished line."""
        path = self._locate()
        try:
            file = path.open("rb", buffering=0)
        except FileNotFoundError:
            return
        with file:
            stat = os.fstat(file.fileno())
            if (self.mark is None or not self.offset) and path != self._locate():
                return  # a relaunch has just moved our log, and this one is the next run's
            if stat.st_size < self.offset or self.mark not in (None, self._mark(file)):
                if path != self._locate():
                    return
                self.offset, self.mark = 0, None
                self.restarts += 1
            self.modified, self._unfinished = stat.st_mtime, b""
            size = stat.st_size if end is None else min(end, stat.st_size)
            while self.offset < size:
                file.seek(self.offset)
                data = file.read(min(CHUNK, size - self.offset))
                used, text = _cut(data, final and self.offset + len(data) == size)
                if not used:
                    self._unfinished = data
                    return
                self.offset += used
                self.mark = self._mark(file)
                yield text

    def _mark(self, file: IO[bytes]) -> int:
        start = file.seek(max(0, self.offset - _MARKED_BYTES))
        return zlib.crc32(file.read(self.offset - start))


def _cut(data: bytes, final: bool, secrets: Sequence[str] = KNOWN) -> tuple[int, str]:
    """Return how many of these bytes form whole lines, and their text, with no half of a secret."""
    # A carriage return at the very end may be the first half of CRLF.
    whole = data.rfind(b"\n") + 1
    whole = max(whole, data.rfind(b"\r", whole, -1) + 1)
    if whole:
        return whole, _decode(data[:whole])
    if final and data:
        return len(data), mask_half(_decode(data).rstrip("\r"), secrets) + "\n"
    if len(data) > _MAX_LINE_LENGTH:
        # Hold back the end for the next piece, so that an error message there stays whole.
        used = _outside_secrets(data, len(data) - _MAX_LINE_LENGTH // 2, secrets)
        return used, _decode(data[:used]) + "\r"
    return 0, ""


def _outside_secrets(data: bytes, cut: int, secrets: Sequence[str]) -> int:
    """Return this offset, or the start of the secret that lies across it."""
    begin = cut - 2 * REACH
    text = data[begin : cut + REACH].decode(errors="surrogateescape")
    for span in reversed(spans(text, secrets)):
        start, end = (begin + len(text[:at].encode(errors="surrogateescape")) for at in span)
        cut = start if start < cut < end else cut
    return cut


def _decode(data: bytes) -> str:
    text = clean_bytes(data).lstrip("\ufeff")
    return text.replace("\r\n", "\n") if "\r" in text else text
