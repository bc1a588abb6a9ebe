"""The bytes on a process's real TCP connections."""

import os
import socket

from dflashctl.agent.system.processes import Process
from dflashctl.agent.system.traffic import tcp_bytes


def test_sent_and_received_bytes_count_for_their_process_alone():
    own = [Process.find(os.getpid())]
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        with sender, server.accept()[0] as receiver:
            before = tcp_bytes(own)
            sender.sendall(bytes(30_000))
            receiver.recv(30_000, socket.MSG_WAITALL)
            assert 30_000 <= tcp_bytes(own) - before <= 60_000
            assert tcp_bytes([]) == 0
