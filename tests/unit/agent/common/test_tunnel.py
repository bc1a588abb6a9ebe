"""Two ends of a tunnel, joined directly, between real sockets."""

import os
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from dflashctl.agent.common.tunnel import WINDOW, Tunnel
from tests.rig.waiting import wait_for


class Link:
    def __init__(self, stack):
        self._stack, self.carried, self.attempts = stack, 0, []
        self.near = Tunnel(lambda frame: self._pass(self.far, frame), print)
        self.far = Tunnel(lambda frame: self._pass(self.near, frame), self._note)
        self._open = threading.Event()
        self._open.set()
        stack.callback(self.close)

    def close(self):
        if self._open.is_set():
            self._open.clear()
            self.near.close()
            self.far.close()

    def to(self, server):
        """Return a function that opens a connection to this server, through the tunnel."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._stack.push(lambda *_: self.close() or listener.close())
        self.near.listen(listener, server.getsockname()[1])
        return lambda: self._stack.enter_context(socket.create_connection(listener.getsockname()))

    def _pass(self, end, frame):
        self.carried += len(frame)
        if self._open.is_set():
            end.receive(frame)

    def _note(self, port, error):
        self.attempts.append(type(error))


@pytest.fixture
def link():
    with ExitStack() as stack:
        yield Link(stack)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def read_all(peer):
    with peer.makefile("rb") as file:
        return file.read()


def test_many_connections_keep_their_own_bytes_and_pass_a_half_close(link, server):
    connect = link.to(server)

    def answer():
        with server.accept()[0] as peer:
            peer.sendall(read_all(peer)[::-1])  # only once the client has finished

    def ask(size):
        client, data = connect(), os.urandom(size)
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return read_all(client) == data[::-1]

    sizes = [0, 3 * WINDOW, *range(1, 100_000, 2_000)]
    with ThreadPoolExecutor(2 * len(sizes)) as pool:
        for _ in sizes:
            pool.submit(answer)
        assert all(pool.map(ask, sizes))
    wait_for(lambda: not link.near._connections and not link.far._connections)


def test_a_reader_that_stalls_holds_up_no_other_and_fills_no_memory(link, server):
    connect, sent = link.to(server), 0
    stalled = connect()
    with server.accept()[0] as flood:
        flood.setblocking(False)
        while sent < 32 * WINDOW and select.select([], [flood], [], 0.5)[1]:
            sent += flood.send(bytes(1 << 16))
        assert link.carried < 16 * WINDOW  # the kernel's buffers hold some too
        other = connect()
        with server.accept()[0] as peer:
            peer.sendall(b"hello")
        assert read_all(other) == b"hello"
    assert len(read_all(stalled)) == sent


def test_a_server_on_ipv6_alone_is_reached(link):
    try:
        server = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with server:
        client = link.to(server)()
        with server.accept()[0] as peer:
            peer.sendall(b"six")
    assert read_all(client) == b"six"


def test_a_port_without_a_server_resets_and_is_reported(link):
    with closing(socket.socket()) as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionResetError):
            link.to(unused)().recv(1)
    assert link.attempts == [ConnectionRefusedError]


@pytest.mark.parametrize("broken", ["server", "tunnel"])
def test_a_cut_answer_does_not_look_whole(link, server, broken):
    client = link.to(server)()
    with server.accept()[0] as peer:
        peer.sendall(b"half")
        assert client.recv(4) == b"half"
        if broken == "tunnel":
            link.close()
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_a_client_that_leaves_ends_an_endless_answer(link, server):
    client = link.to(server)()
    with server.accept()[0] as peer, suppress(ConnectionError):
        client.close()
        while True:
            peer.sendall(bytes(1 << 16))
    wait_for(lambda: not link.near._connections and not link.far._connections)
