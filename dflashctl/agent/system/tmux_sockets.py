"""Find the tmux servers that may hold runs, and get back a socket that one of them has lost.

A cleaner of /tmp removes sockets, and the server then runs on where no client can reach it. SIGUSR1
makes it bind its old name again, even if a newer server has that name by now.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

from .locks import locked
from .processes import Process, all_processes

# The names of sockets, as `tmux -L` takes them. A server that had to give way gets OWN-<pid>.
DEFAULT, OWN = "default", "dflashctl"

_SERVER = "tmux: server"
_TIMEOUT = 3.0


def servers(folder: Path) -> dict[str, int]:
    """Return the pid of each server that listens in this folder, by the name of its socket."""
    paths = [folder / DEFAULT, *sorted(folder.glob(f"{OWN}*"))]
    return {path.name: pid for path in paths if (pid := _listener(path))}


def recover(folder: Path) -> None:
    """Give a socket to each server that has panes, and has lost its socket in this folder."""
    for server, path in _started_in(folder).items():
        if server.pid not in servers(folder).values():
            # A launch may hold the lock on the folder for long, so this one is on the server.
            with suppress(OSError), locked(Path(f"/proc/{server.pid}"), lambda: None):
                if server.pid not in servers(folder).values():
                    _rebind(server, path)


def _started_in(folder: Path) -> dict[Process, Path]:
    """Return our user's servers with the socket that each made, which its panes have in $TMUX."""
    processes = all_processes()
    running = {process.pid: process for process in processes if process.name == _SERVER}
    wanted = {str(folder.resolve() / name) for name in (DEFAULT, OWN)}
    found = {}
    for process in processes:
        if server := running.get(process.parent):
            path = process.environment().get("TMUX", "").rpartition(f",{server.pid},")[0]
            if path in wanted and not _has_another(server, folder.resolve().parent):
                found[server] = Path(path)
    return found


def _has_another(server: Process, folder: Path) -> bool:
    """Whether this path means another folder to the server, as /tmp does under PrivateTmp."""
    with suppress(OSError):
        return not folder.samefile(f"/proc/{server.pid}/root{folder}")
    return False


def _rebind(server: Process, path: Path) -> None:
    if not (holder := _listener(path)):
        _signal_and_wait(server, path)
    elif (newer := Process.find(holder)) and newer.name == _SERVER:
        # A socket works under any name. The newer server keeps this one, which people now use.
        spare = path.with_name(f"{OWN}-{holder}")
        spare.unlink(missing_ok=True)
        os.link(path, spare)
        if _signal_and_wait(server, path):
            path.replace(path.with_name(f"{OWN}-{server.pid}"))
        spare.replace(path)


def _signal_and_wait(server: Process, path: Path) -> bool:
    server.signal(signal.SIGUSR1)
    deadline = time.monotonic() + _TIMEOUT
    while _listener(path) != server.pid:
        if time.monotonic() > deadline or not server.alive():
            return False
        time.sleep(0.01)
    return True


def _listener(path: Path) -> int | None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as client:
        client.settimeout(_TIMEOUT)
        client.connect(str(path))
        return int(
            struct.unpack("i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
        )
    return None
