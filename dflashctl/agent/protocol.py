"""Frames between the CLI and the agent: one byte of kind, four of length, then the payload."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

# What the agent prints first. Everything before it came from a login shell.
GREETING = b"\x00dflashctl-agent\x00"

_HEADER = struct.Struct(">cI")
_MESSAGE, _DATA = b"M", b"D"
_CHUNK = 1 << 20


class Channel:
    """Messages and byte streams over a pair of blocking functions.

    `read(n)` returns at most n bytes, and none at the end. `write` takes all that it is given.
    """

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read = read
        self._write = write

    def send(self, message: object) -> None:
        self._send_frame(_MESSAGE, zlib.compress(json.dumps(message).encode(), 1))

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other side has gone."""
        return json.loads(zlib.decompress(self._receive_frame(_MESSAGE)))

    def send_file(self, file: IO[bytes]) -> None:
        while chunk := file.read(_CHUNK):
            self._send_frame(_DATA, chunk)
        self._send_frame(_DATA, b"")

    def receive_file(self) -> Iterator[bytes]:
        while chunk := self._receive_frame(_DATA):
            yield chunk

    def _send_frame(self, kind: bytes, payload: bytes) -> None:
        self._write(_HEADER.pack(kind, len(payload)) + payload)

    def _receive_frame(self, expected: bytes) -> bytes:
        kind, size = _HEADER.unpack(self._read_exactly(_HEADER.size))
        if kind != expected:
            raise EOFError("another program wrote into the stream")
        return self._read_exactly(size)

    def _read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = self._read(size - len(data))
            if not chunk:
                raise EOFError("the stream ended")
            data += chunk
        return bytes(data)
