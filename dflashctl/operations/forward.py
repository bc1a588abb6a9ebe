"""`forward`: listen on the laptop's loopback, and keep a tunnel to the host's open."""

import errno
import re
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.tunnel import LOOPBACK, Tunnel, network_id
from dflashctl.host.connection import Host
from dflashctl.operations.reconnect import Reconnector

_MAX_PORT = 65535
_POLL = 0.2


class Forwarded(TypedDict):
    local: int
    port: int
    listening: bool  # whether the host had a server on that port when the forward began


def forward(
    host: Host,
    words: Sequence[str],
    on_ready: Callable[[list[Forwarded]], None],
    stop: threading.Event,
) -> None:
    """Forward until `stop` is set. During an outage, new connections wait on the listeners."""
    with ExitStack() as stack:
        listeners = {
            listener: port
            for local, port in _parse(words)
            for listener in _listen(local, port, stack)
        }
        pairs = {listener.getsockname()[1]: port for listener, port in listeners.items()}
        own_ports = [port for port in pairs.values() if port in pairs]
        reconnector, started = Reconnector(host, None), False

        def on_start(open_ports: list[int]) -> None:
            nonlocal started
            reconnector.heard()
            if not started:
                on_ready(
                    [
                        Forwarded(local=n, port=p, listening=p in open_ports)
                        for n, p in pairs.items()
                    ]
                )
            started = True

        def carry() -> None:
            if not stop.is_set():
                _carry(host, listeners, own_ports, on_start, stop)

        reconnector.run(carry, lambda: None, lambda: False)


def _carry(
    host: Host,
    listeners: dict[socket.socket, int],
    own_ports: list[int],
    on_start: Callable[[list[int]], None],
    stop: threading.Event,
) -> None:
    """Forward through one agent, until `stop` is set or the connection is lost."""
    ended, reported = threading.Event(), set()

    def on_attempt(port: int, error: OSError | None) -> None:
        if error and error.errno not in reported:
            reported.add(error.errno)
            host.notice(f"connections for port {port} have to wait: {error.strerror}")

    def await_stop() -> None:
        while not ended.wait(_POLL):
            if stop.is_set():
                return host.send(None)
        return None

    def begin(listening: list[int]) -> None:
        for listener, port in listeners.items():
            tunnel.listen(listener, port)
        threading.Thread(target=await_stop, daemon=True).start()
        on_start(listening)

    request = requests.ForwardRequest(network=network_id(), own_ports=own_ports)
    with closing(Tunnel(host.send, on_attempt)) as tunnel:
        try:
            frames = requests.BYTES.to(tunnel.receive)
            host.request(requests.FORWARD, request, requests.FORWARDING.to(begin), frames)
        finally:
            ended.set()


def _parse(words: Sequence[str]) -> list[tuple[int, int]]:
    hint = "write PORT or LOCAL:PORT, such as 6006 or 16006:6006; both ends are on loopback"
    if not words:
        raise UsageError("there is no port to forward", hint)
    pairs: list[tuple[int, int]] = []
    for word in words:
        match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", word)
        local, port = (int(match[1] or match[2]), int(match[2])) if match else (0, 0)
        if not port or max(local, port) > _MAX_PORT:
            raise UsageError(f"{word!r} is not a port from 1 to {_MAX_PORT}", hint)
        if local and local in dict(pairs):
            raise UsageError(f"the local port {local} is given twice", hint)
        pairs.append((local, port))
    return pairs


def _listen(local: int, port: int, stack: ExitStack) -> list[socket.socket]:
    """Listen on both loopback addresses, since `localhost` may mean either."""
    listeners: list[socket.socket] = []
    for family, address in LOOPBACK:
        number = listeners[0].getsockname()[1] if listeners else local
        try:
            listener = socket.create_server(
                (address, number), family=family, backlog=socket.SOMAXCONN
            )
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            if listeners and not (taken and local):
                continue  # this machine has no IPv6
            reason = "another program has it" if taken else str(error.strerror).partition(" (")[0]
            raise CheckFailed(
                f"cannot listen on port {number} of this machine: {reason}",
                f"write another local port before it, or 0 for any free one: 0:{port}",
            ) from None
        listeners.append(stack.enter_context(listener))
    return listeners
