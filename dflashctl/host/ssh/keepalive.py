"""OpenSSH's ServerAliveInterval for paramiko, whose own keepalive waits for no answer."""

import threading
from contextlib import suppress

import paramiko
from paramiko.packet import Packetizer


class CountingPacketizer(Packetizer):
    """Counts the intervals since the last packet. Any packet is a sign of life."""

    silent_intervals = 0

    def read_message(self) -> tuple[int, paramiko.Message]:
        message = super().read_message()
        self.silent_intervals = 0
        return message


def keep_alive(transport: paramiko.Transport, interval: int, count: int) -> None:
    """Ask the server for an answer at each interval. Close after `count` silent ones in a row."""
    packetizer = transport.packetizer
    assert isinstance(packetizer, CountingPacketizer)

    def ask() -> None:
        with suppress(paramiko.SSHException, OSError, EOFError):
            transport.global_request("keepalive@openssh.com")

    def count_intervals() -> None:
        transport.join(interval)
        while transport.is_active():
            if packetizer.silent_intervals >= count:
                transport.close()
                return
            packetizer.silent_intervals += 1
            threading.Thread(target=ask, daemon=True).start()  # it blocks if the peer is silent
            transport.join(interval)

    threading.Thread(target=count_intervals, daemon=True).start()
