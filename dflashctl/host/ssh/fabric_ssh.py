"""ssh through fabric and paramiko: for passwords, for Windows, or with no ssh client."""

import logging
import shlex
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fabric
import paramiko
from paramiko.auth_strategy import AuthFailure

from dflashctl.agent.common.errors import HostError
from dflashctl.config.values import Destination
from dflashctl.host.ssh import errors as ssh_errors
from dflashctl.host.ssh.config import SshTarget
from dflashctl.host.ssh.keepalive import CountingPacketizer, keep_alive
from dflashctl.host.ssh.known_hosts import KnownHosts
from dflashctl.host.ssh.login import Login
from dflashctl.host.transport import Command, Drain, Transport, UploadFailed, trace

_MAX_JUMPS = 8
_FAILURES = (paramiko.SSHException, OSError, EOFError)

# Without this, paramiko also prints a traceback for each failure that we report.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class FabricSsh(Transport):
    def __init__(self, target: SshTarget, connect_timeout: float, password: str | None) -> None:
        self._target, self._timeout = target, connect_timeout
        self._hops: list[Any] = []
        self._connection = self._connect(target, password, None)

    def start(self, argv: list[str]) -> Command:
        # Use the channel directly: fabric's run() sends stdin bytewise, and decodes stdout.
        trace(["(fabric)", self._target.destination.login, shlex.join(argv)])
        try:
            channel = self._connection.transport.open_session(timeout=self._timeout)
            channel.exec_command(shlex.join(argv))
        except _FAILURES as error:
            raise ssh_errors.unreachable(self._target, _reason(error)) from None
        return _ChannelCommand(channel)

    def upload(self, source: Path, destination: str) -> None:
        trace(["(sftp)", str(source), f"{self._target.destination.login}:{destination}"])
        try:
            self._connection.put(str(source), destination, preserve_mode=False)
        except (*_FAILURES, paramiko.SFTPError) as error:
            raise UploadFailed(f"sftp: {_reason(error)}") from None

    def explain(self, code: int | None, errors: str) -> HostError | None:
        if self._connection.is_connected:
            return None
        return ssh_errors.unreachable(self._target, "the connection was lost")

    def close(self) -> None:
        for connection in reversed(self._hops):
            connection.client.close()

    def _connect(
        self, target: SshTarget, password: str | None, gateway: Any, depth: int = 0
    ) -> Any:
        if depth > _MAX_JUMPS:
            raise ssh_errors.unreachable(self._target, "ProxyJump goes round in a circle")
        if gateway is None:
            for jump in filter(None, target.get("proxyjump").split(",")):
                hop = SshTarget.resolve(Destination.parse(jump), target.config_file)
                gateway = self._connect(hop, None, gateway, depth + 1)
        known_hosts = KnownHosts(target)

        class Transport(paramiko.Transport):
            @property
            def preferred_keys(self) -> list[str]:
                return sorted(super().preferred_keys, key=known_hosts.rank)

        try:
            connection = fabric.Connection(
                target.hostname,
                user=target.user,
                port=target.port,
                # An empty config, since `target` has resolved the user's already.
                config=fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True),
                connect_timeout=self._timeout,
                connect_kwargs={
                    "sock": self._open_socket(target, gateway),
                    "banner_timeout": self._timeout,
                    "auth_strategy": Login(target, password),
                    "transport_factory": partial(Transport, packetizer_class=CountingPacketizer),
                },
            )
            self._hops.append(connection)
            connection.client.set_missing_host_key_policy(known_hosts)
            connection.open()
        except AuthFailure:
            raise ssh_errors.login_refused(target) from None
        except _FAILURES as error:
            raise ssh_errors.unreachable(target, _reason(error)) from None
        keep_alive(connection.transport, *target.keepalive())
        return connection

    def _open_socket(self, target: SshTarget, gateway: Any) -> object:
        address = (target.hostname, target.port)
        if gateway:
            return gateway.transport.open_channel(
                "direct-tcpip", address, ("", 0), timeout=self._timeout
            )
        if command := target.get("proxycommand"):
            return paramiko.ProxyCommand(shlex.join(["sh", "-c", f"exec {target.expand(command)}"]))
        connection = socket.create_connection(address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


class _ChannelCommand:
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel
        self._errors = Drain(channel.recv_stderr)

    def read(self, size: int) -> bytes:
        return self._channel.recv(size)

    def write(self, data: bytes) -> None:
        self._channel.sendall(data)

    def finish(self, timeout: float) -> tuple[int | None, str]:
        with suppress(*_FAILURES):
            self._channel.shutdown_write()
        ended = self._channel.status_event.wait(timeout)
        return self._channel.exit_status if ended else None, self._errors.text(ended)

    def abandon(self) -> None:
        self._channel.close()


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or "the connection was closed"
