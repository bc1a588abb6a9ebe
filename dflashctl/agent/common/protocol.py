"""Frames between the CLI and the agent: one byte of kind, four of length, then the payload."""

from __future__ import annotations

import json
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# What the agent prints first. Everything before it came from a login shell.
HANDSHAKE = b"\x00dflashctl-agent\x00"
# How often the agent shows that it is alive, while it works on a request.
HEARTBEAT_SECONDS = 1.0

_HEADER = struct.Struct(">cI")
_MESSAGE, _DATA, _PACKED_DATA = b"M", b"D", b"Z"
_SAMPLE = 4096


class Channel:
    """Send and receive messages and bytes through two blocking functions. Any thread may send.

    `read(n)` returns at most n bytes, and b"" at the end. `write` must write all of its argument.
    """

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read = read
        self._write = write
        self._writing = threading.Lock()

    def send(self, message: object) -> None:
        """Send bytes as they are, and anything else as JSON."""
        if isinstance(message, bytes):
            frame = data_frame(message)
        else:
            frame = _frame(_MESSAGE, zlib.compress(json.dumps(message).encode(), 1))
        self.send_frames([frame])

    def send_frames(self, frames: Iterable[bytes]) -> None:
        for frame in frames:
            with self._writing:
                self._write(frame)

    def receive(self) -> Any:
        """Return the next message. Raise EOFError if the other side has gone."""
        kind, size = _HEADER.unpack(self._read_exactly(_HEADER.size))
        if kind == _DATA:
            return self._read_exactly(size)
        try:
            if kind in (_MESSAGE, _PACKED_DATA):
                payload = zlib.decompress(self._read_exactly(size))
                return json.loads(payload) if kind == _MESSAGE else payload
        except (zlib.error, ValueError):
            pass
        raise EOFError("another program wrote into the stream")

    def receive_stream(self) -> Iterator[bytes]:
        """Yield frames of bytes until an empty one ends the stream."""
        while chunk := self.receive():
            yield chunk

    def _read_exactly(self, size: int) -> bytes:
        chunks = []
        while size:
            if not (chunk := self._read(size)):
                raise EOFError("the stream ended")
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)


def data_frame(data: bytes) -> bytes:
    """Frame bytes, compressed if a sample halves. On weights, zlib is slower than a network."""
    middle = max(0, len(data) - _SAMPLE) // 2
    sample = data[middle : middle + _SAMPLE]
    if len(zlib.compress(sample, 1)) < len(sample) / 2:
        return _frame(_PACKED_DATA, zlib.compress(data, 1))
    return _frame(_DATA, data)


def _frame(kind: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]
