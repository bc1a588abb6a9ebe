"""Carry many TCP connections over one stream of frames. The laptop and the agent each run one end.

A frame is a kind, a connection's number, and a payload. Each direction of a connection has a
window: its sender stops reading until the other end reports that it has passed the data on. So a
slow reader holds up only its own connection, and fills no more memory than the window.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from .files import read_text

LOOPBACK = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
WINDOW = 1 << 21

_CHUNK = 1 << 16
_FRAME_COST = 64  # what a frame takes of the window beyond its data, so that tiny ones count too
_HEADER = struct.Struct(">cQ")
_OPEN, _DATA, _PASSED_ON, _RESET = b"O", b"D", b"P", b"R"  # empty data ends one direction
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")
# Once one direction has failed, the seconds that the other has to deliver an answer, such as a 413.
_GRACE = 1.0
_RETRY_SECONDS = 0.5
# Numbers are never reused, so a late frame from before a reconnect belongs to no connection.
_numbers = itertools.count()


def network_id() -> str | None:
    """Return what tells this process's loopback from any other, on Linux."""
    with suppress(OSError):
        return read_text("/proc/sys/kernel/random/boot_id") + os.readlink("/proc/self/ns/net")
    return None


class Tunnel:
    """One end, which works on a thread of its own until `close`."""

    def __init__(
        self,
        send: Callable[[bytes], object],
        on_attempt: Callable[[int, OSError | None], None],
    ) -> None:
        """`on_attempt` gets a port and why a connection was not made, or None when one was."""
        self._send, self._on_attempt = send, on_attempt
        self._connections: dict[int, _Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # Windows' default loop would keep the listeners from being used again after a reconnect.
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def listen(self, listener: socket.socket, port: int) -> None:
        """Carry each connection of this socket to a port on the other end's loopback."""
        listener.setblocking(False)
        self._loop.call_soon_threadsafe(self._start, self._accept(listener, port))

    def receive(self, frame: bytes) -> None:
        """Take a frame from the other end. This never blocks, so the two ends cannot deadlock."""
        self._loop.call_soon_threadsafe(self._dispatch, frame)

    def close(self) -> None:
        """Reset the connections that are still open. The listeners stay as they are."""
        asyncio.run_coroutine_threadsafe(self._cancel(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _cancel(self) -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _dispatch(self, frame: bytes) -> None:
        (kind, number), payload = _HEADER.unpack_from(frame), frame[_HEADER.size :]
        if kind == _OPEN:
            self._start(self._connect(self._add(number), int(payload)))
        elif connection := self._connections.get(number):
            connection.receive(kind, payload)

    def _add(self, number: int) -> _Connection:
        def send(kind: bytes, payload: bytes) -> None:
            with suppress(OSError):  # the thread that receives learns of it too
                self._send(_HEADER.pack(kind, number) + payload)

        self._connections[number] = _Connection(send, lambda: self._connections.pop(number))
        return self._connections[number]

    async def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            try:
                peer, _ = await self._loop.sock_accept(listener)
            except OSError as error:  # such as too many open files
                self._on_attempt(port, error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            connection = self._add(next(_numbers))
            connection.send(_OPEN, b"%d" % port)
            self._start(connection.carry(peer))

    async def _connect(self, connection: _Connection, port: int) -> None:
        errors = []
        for family, address in LOOPBACK:
            peer = None
            try:
                peer = socket.socket(family)
                peer.setblocking(False)
                await self._loop.sock_connect(peer, (address, port))
            except OSError as error:
                errors.append(error)
                if peer:
                    peer.close()
            else:
                self._on_attempt(port, None)
                return await connection.carry(peer)
        self._on_attempt(port, errors[0])
        connection.send(_RESET, b"")
        connection.forget()
        return None


class _Connection:
    def __init__(self, send: Callable[[bytes, bytes], None], forget: Callable[[], object]) -> None:
        self.send, self.forget = send, forget
        self._arrived: asyncio.Queue[bytes | None] = asyncio.Queue()  # None stands for a reset
        self._window, self._widened = WINDOW, asyncio.Event()
        self._reset = asyncio.Event()

    def receive(self, kind: bytes, payload: bytes) -> None:
        if kind == _DATA:
            self._arrived.put_nowait(payload)
        elif kind == _PASSED_ON:
            self._window += int(payload)
            self._widened.set()
        else:
            self._arrived.put_nowait(None)
            self._reset.set()

    async def carry(self, peer: socket.socket) -> None:
        """Relay both directions until each has ended, or until either side is reset."""
        reading, writing = map(asyncio.create_task, (self._read(peer), self._write(peer)))
        reset, whole = asyncio.create_task(self._reset.wait()), False
        try:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pending = {reading, writing, reset}
            while pending != {reset}:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                if reset in done or any(task.exception() for task in done):
                    await asyncio.wait([writing if reset.done() else reading], timeout=_GRACE)
                    raise ConnectionResetError
            whole = True
        except OSError:
            self.send(_RESET, b"")
        finally:
            self.forget()
            if not whole:  # close it with a reset, so that no cut answer looks whole
                with suppress(OSError):
                    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(1, 0))
            for task in (reading, writing, reset):
                task.cancel()
            with peer:  # close it only once the loop no longer watches it
                await asyncio.gather(reading, writing, reset, return_exceptions=True)

    async def _read(self, peer: socket.socket) -> None:
        while data := await asyncio.get_running_loop().sock_recv(peer, _CHUNK):
            self.send(_DATA, data)
            self._window -= len(data) + _FRAME_COST
            await asyncio.sleep(0)  # let the other connections take a turn
            while self._window <= 0:
                self._widened.clear()
                await self._widened.wait()
        self.send(_DATA, b"")

    async def _write(self, peer: socket.socket) -> None:
        passed_on = 0
        while data := await self._arrived.get():
            await asyncio.get_running_loop().sock_sendall(peer, data)
            passed_on += len(data) + _FRAME_COST
            if passed_on >= WINDOW // 4:
                self.send(_PASSED_ON, b"%d" % passed_on)
                passed_on = 0
        if data is not None:
            peer.shutdown(socket.SHUT_WR)
