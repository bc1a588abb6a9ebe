"""The user's own ssh and scp, on one multiplexed connection that stays open between commands."""

import hashlib
import math
import os
import re
import shlex
import stat
import subprocess
import tempfile
from pathlib import Path

from dflashctl.agent.common.errors import HostError
from dflashctl.config.values import Destination
from dflashctl.head_start import HEAD_START
from dflashctl.host.payload import ARGUMENTS
from dflashctl.host.ssh import errors as ssh_errors
from dflashctl.host.ssh.config import SshTarget
from dflashctl.host.transport import Command, Subprocess, Transport, UploadFailed, can_ask, trace

_OPTIONS = {
    "StrictHostKeyChecking": "yes",
    # Turn off what a user's config may set up for login shells, since it breaks commands.
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "RequestTTY": "no",
    "LogLevel": "ERROR",
}
_CONTROL_PERSIST = "10m"
# A socket's path holds 104 bytes on macOS, and ssh adds 17 to it while it makes one.
_MAX_SOCKET_PATH = 86
_SSH_FAILED = 255


class OpenSsh(Transport):
    def __init__(self, target: SshTarget, connect_timeout: float) -> None:
        self._target = target
        interval, count = target.keepalive()
        self._plain = _OPTIONS | {
            "ConnectTimeout": str(math.ceil(connect_timeout)),
            "ServerAliveInterval": str(interval),
            "ServerAliveCountMax": str(count),
        }
        options = dict(self._plain)
        self._socket = socket = _control_socket(target)
        if socket:
            options |= {
                "ControlMaster": "auto",
                "ControlPath": socket,
                "ControlPersist": _CONTROL_PERSIST,
            }
        if not can_ask() and not os.environ.get("SSH_ASKPASS"):
            options["BatchMode"] = "yes"
        self._options = _arguments(target, options)

    def start(self, argv: list[str]) -> Command:
        host = self._target.destination.host
        command = ["ssh", *self._options, "--", host, shlex.join(argv)]
        if self._socket and argv[-len(ARGUMENTS) :] == ARGUMENTS:
            return Subprocess(command, started=HEAD_START.take(self._socket, command))
        return Subprocess(command)

    def start_beside(self, argv: list[str]) -> Command:
        # With no master, ssh would connect by itself, which this ProxyCommand prevents.
        options = ["-o", "ProxyCommand=false", "-o", "ControlMaster=no", *self._options]
        return Subprocess(["ssh", *options, "--", self._target.destination.host, shlex.join(argv)])

    def upload(self, source: Path, destination: str) -> None:
        host = self._target.destination.host
        remote = f"[{host}]:{destination}" if ":" in host else f"{host}:{destination}"
        command = ["scp", *self._options, "--", str(source), remote]
        trace(command)
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            raise UploadFailed(f"scp: {error.strerror}") from None
        if done.returncode != 0:
            raise UploadFailed(" ".join(done.stderr.decode(errors="replace").split()))

    def explain(self, code: int | None, errors: str) -> HostError | None:
        if code != _SSH_FAILED:
            return None
        target, errors = self._first_failure(errors)
        if "REVOKED HOST KEY" in errors:
            return ssh_errors.revoked_host_key(target)
        if changed := re.search(r"Offending \S+ key in (.+):\d+", errors):
            return ssh_errors.changed_host_key(target, changed[1])
        if "Host key verification failed" in errors:
            return ssh_errors.unknown_host_key(target)
        if "Permission denied (" in errors or "Too many authentication failures" in errors:
            return ssh_errors.login_refused(target)
        return ssh_errors.unreachable(target, " ".join(errors.split()) or "ssh gave no reason")

    def _first_failure(self, errors: str) -> tuple[SshTarget, str]:
        """Find the jump host that failed, since a multiplexed connection hides its error."""
        jumps = list(filter(None, self._target.get("proxyjump").split(",")))
        if "kex_exchange_identification" not in errors and "Connection closed" not in errors:
            return self._target, errors
        for number, jump in enumerate(jumps):
            hop = SshTarget.resolve(Destination.parse(jump), self._target.config_file)
            options = self._plain | {"ControlPath": "none", "BatchMode": "yes"}
            if number:
                options["ProxyJump"] = ",".join(jumps[:number])
            command = ["ssh", *_arguments(hop, options), "--", hop.destination.host, "true"]
            code, detail = Subprocess(command).finish(int(options["ConnectTimeout"]) * 2)
            if code == _SSH_FAILED:
                return hop, detail
        return self._target, errors


def _arguments(target: SshTarget, options: dict[str, str]) -> list[str]:
    pairs = (("-o", f"{name}={value}") for name, value in options.items())
    return [*target.arguments(), *(word for pair in pairs for word in pair)]


def _control_socket(target: SshTarget) -> str | None:
    """Return a socket path named by the whole config. ssh's %C ignores jump hosts."""
    if os.name == "nt":
        return None
    name = hashlib.sha256(ascii((target.arguments(), target.options)).encode()).hexdigest()[:16]
    for base in (os.environ.get("XDG_RUNTIME_DIR"), tempfile.gettempdir(), "/tmp"):
        folder = Path(base or "", f"dflashctl-{os.getuid()}")
        path = str(folder / name)
        if (
            len(path) <= _MAX_SOCKET_PATH
            and re.fullmatch(r"/[\w./-]+", path, re.ASCII)
            and _private(folder)
        ):
            return path
    return None


def _private(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077
