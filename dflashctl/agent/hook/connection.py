"""A process's connection to the supervisor, which never blocks. facts.py describes the packets."""

from __future__ import annotations

import _socket
import os
from _json import encode_basestring_ascii

from . import descriptors

SOCKET_VARIABLE = "DFLASHCTL_FACTS"
MAX_PACKET_BYTES = 1 << 16
LEFT_OUT = "\n  ...\n"  # stands for the middle of a traceback that is too long for a packet
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class _Socket(_socket.socket):
    def __del__(self) -> None:
        """Leave the descriptor open, since its number may be the job's by now."""


class Connection:
    def __init__(self, name: str, nested: bool) -> None:
        self._name, self._nested = name, nested
        self._socket: _Socket | None = None
        self._greeted = False
        # Once the supervisor is gone, anyone could take its socket's name.
        self.gone = not name

    def open(self) -> bool:
        """Connect and say hello, unless that is done. Return whether facts can be sent."""
        if self._socket and not descriptors.is_ours(self._socket.fileno()):
            self._socket = None
        if not self._socket and not self.gone:
            self._connect()
        if self._socket and not self._greeted:
            rank = os.environ.get("RANK", "")
            number = int(rank) if rank.isdecimal() else None
            hello = {"kind": "hello", "rank": number, "nested": self._nested}
            self._greeted = self.send(encode([hello]))
        return bool(self._socket and self._greeted)

    def _connect(self) -> None:
        try:
            socket = _Socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET | _socket.SOCK_NONBLOCK)
        except OSError:  # no descriptor is left
            return
        try:
            socket.connect("\0" + self._name)
        except OSError as error:
            self.gone = not isinstance(error, BlockingIOError)
            socket.close()
        else:
            descriptors.claim(socket.fileno())
            self._socket, self._greeted = socket, False

    def send(self, packet: str) -> bool:
        """Return whether the packet left. It does not while the supervisor is behind."""
        try:
            flags = _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL
            return bool(self._socket and self._socket.send(packet.encode(), flags))
        except ConnectionError:
            self.close()
        except OSError:
            pass
        return False

    def close(self) -> None:
        if self._socket:
            descriptors.close(self._socket.fileno())
        self._socket, self.gone = None, True


def encode(value: object) -> str:
    """Return ASCII JSON. Importing `json` would cost more than all the rest of the hook."""
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if isinstance(value, dict):
        pairs = [f"{encode_basestring_ascii(key)}:{encode(one)}" for key, one in value.items()]
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(encode, value))}]"
    if value is None:
        return "null"
    text = repr(value).lower()
    return _NOT_FINITE.get(text, text)


def pack(facts: list[str]) -> list[str]:
    """Put encoded facts into as few packets as keeps their order."""
    packets: list[list[str]] = []
    room = 0
    for fact in facts:
        if len(fact) + 1 > room:
            packets.append([])
            room = MAX_PACKET_BYTES - 1
        packets[-1].append(fact)
        room -= len(fact) + 1
    return [f"[{','.join(packet)}]" for packet in packets]
