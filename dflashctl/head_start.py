"""Start the host's Python before loading the command line, since each takes half a second.

A command records the ssh command lines that started its agents. The next command with the same
folder, hosts.yaml and host starts them first, but only over ssh connections that are still open, so
it never logs in. Each process waits for input, and is used only if the settings lead to the same
command line. Otherwise its input is closed, and it exits having done nothing.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import zlib
from contextlib import suppress

_PIPE = subprocess.PIPE


class _HeadStart:
    def __init__(self) -> None:
        self._note = ""
        self._known: dict[str, object] = {}
        self._waiting: list[subprocess.Popen[bytes]] = []
        self._used: list[tuple[str, list[str]]] = []
        self._lock = threading.Lock()

    def begin(self, arguments: list[str]) -> None:
        if sys.platform == "win32":
            return
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._note = _note_for(arguments)
            with open(self._note, "rb") as file:
                self._known = known = json.load(file)
            if _stamp(known["config"]) == known["stamp"]:
                self._waiting += [
                    subprocess.Popen(argv, bufsize=0, stdin=_PIPE, stdout=_PIPE, stderr=_PIPE)
                    for control_socket, argv in known["commands"]
                    if _is_alive(control_socket)
                ]

    def take(self, control_socket: str, argv: list[str]) -> "subprocess.Popen[bytes] | None":
        """Return the process that was started early with this command line, if there is one."""
        with self._lock:
            if (control_socket, argv) not in self._used:
                self._used.append((control_socket, argv))
            found = next((one for one in self._waiting if one.args == argv), None)
            if found:
                self._waiting.remove(found)
            return found

    def note(self, config: str) -> None:
        """Record the command lines that this command used, for the next command to start."""
        if self._note and self._used:
            with suppress(OSError):
                commands = sorted(map(list, self._used))
                known = {"config": config, "stamp": _stamp(config), "commands": commands}
                if known != self._known:
                    os.makedirs(os.path.dirname(self._note), mode=0o700, exist_ok=True)
                    with open(draft := f"{self._note}.{os.getpid()}", "w") as file:
                        json.dump(known, file)
                    os.replace(draft, self._note)


HEAD_START = _HeadStart()


def cache_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(base, "dflashctl")


def _note_for(arguments: list[str]) -> str:
    """Return the record's path, which depends on everything that picks the host."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    picks = [
        pair if pair[0] in ("-H", "--host", "--config") else pair[0]
        for pair in zip(own, [*own[1:], ""], strict=True)
        if pair[0].startswith(("-H", "--host", "--config"))
    ]
    variables = [os.environ.get(name) for name in ("DFLASHCTL_HOST", "DFLASHCTL_CONFIG")]
    key = zlib.crc32(ascii((os.getcwd(), picks, variables)).encode())
    folder = os.path.join(cache_folder(), "head-start")
    # The record holds a command to run, so only its owner may have access.
    with suppress(FileNotFoundError):
        info = os.stat(folder)
        if info.st_uid != os.getuid() or info.st_mode & 0o077:
            raise PermissionError(folder)
    return os.path.join(folder, f"{key:08x}.json")


def _stamp(path: str) -> list[int]:
    info = os.stat(path)
    return [info.st_size, info.st_ctime_ns, info.st_ino]


def _is_alive(control_socket: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(control_socket) == 0
