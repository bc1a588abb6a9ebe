"""Count the bytes on processes' TCP connections, which /proc/PID/io leaves out."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from .processes import Process

# From linux/sock_diag.h, inet_diag.h and tcp.h. `ss -ti` asks the same question.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO, _ALL_STATES = 2, 0xFFFFFFFF
_HEADER = struct.Struct("IHHII")
_INODE_AT, _ATTRIBUTES_AT, _BYTES_ACKED_AT = 68, 72, 120


def tcp_bytes(processes: Iterable[Process]) -> int:
    """Return the bytes sent and received on their open connections, or 0 if that is not known."""
    files = {file for process in processes for file in process.open_files()}
    total = 0
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, struct.error):
            for connection in _connections(family):
                if f"socket:[{struct.unpack_from('I', connection, _INODE_AT)[0]}]" in files:
                    total += _bytes_of(connection)
    return total


def _connections(family: int) -> Iterator[bytes]:
    """Yield the kernel's description of each TCP socket."""
    wanted = 1 << (_INET_DIAG_INFO - 1)
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, wanted, _ALL_STATES)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(header + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind = _HEADER.unpack_from(data)[:2]
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end of the list, or an error
                    return
                yield data[_HEADER.size : length]
                data = data[_aligned(length) :]


def _bytes_of(connection: bytes) -> int:
    at = _ATTRIBUTES_AT
    while at < len(connection):
        length, kind = struct.unpack_from("HH", connection, at)
        if kind == _INET_DIAG_INFO:
            return int(sum(struct.unpack_from("QQ", connection, at + 4 + _BYTES_ACKED_AT)))
        at += _aligned(length)
    return 0


def _aligned(length: int) -> int:
    return max(4, (length + 3) // 4 * 4)
