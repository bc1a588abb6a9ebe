"""Run commands on a host: this machine or one over ssh, or a container on either."""

import math
import os
import re
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from dflashctl.agent.bootstrap import NOT_LINUX, TOO_OLD
from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.text import clean_bytes
from dflashctl.config.load import HostConfig
from dflashctl.config.values import Destination
from dflashctl.config.variables import expand
from dflashctl.host.proxmox.pct import Frozen, Pct
from dflashctl.host.ssh.config import SshTarget
from dflashctl.host.ssh.errors import commands_refused
from dflashctl.host.ssh.openssh import OpenSsh
from dflashctl.host.transport import Command, Local, Transport

_NOT_FOUND = 127
# Its output differs from its text, which a forced command may repeat. `sh` passes it the files.
_PROBE = 'echo commands "run here"; grep -sHx 1 /dev/null "$@"; exit 0'
_PROBE_TIMEOUT = 5
_MAX_PROBE_OUTPUT = 1 << 16
# The exit codes of `pct exec` when the container's init ends all processes, and when it is gone.
_ENDED_BY = {
    128 + 15: "SIGTERM, as when the container shuts down or reboots",
    128 + 9: "SIGKILL, as when the container is stopped or runs out of memory",
}


class AgentFailed(HostError):
    """The host was reached, but the agent did not start there, or it crashed."""


class NoPython(AgentFailed):
    """This interpreter cannot run the agent, though another may."""


class PythonMissing(NoPython):
    """This interpreter does not exist."""


class Machine:
    def __init__(
        self, config: HostConfig, notice: Callable[[str], None], deadline: float = math.inf
    ) -> None:
        """After `deadline`, on the monotonic clock, nothing waits for a machine that is silent."""
        self._config, self.notice, self.deadline = config, notice, deadline
        settings = config.settings
        self.connect_timeout = settings.connect_timeout
        self._target: SshTarget | None = None
        self.transport: Transport = Local()
        self._shell, self.name = "", "this machine"
        if settings.ssh:
            file = settings.ssh_config and config.root / os.path.expanduser(settings.ssh_config)
            target = SshTarget.resolve(Destination.parse(settings.ssh), file or None)
            self._target, self.transport = target, _ssh_transport(config, target, deadline)
            self._shell, self.name = target.command_line(), target.destination.host
        container = settings.container
        self.pct = Pct(container, settings.sudo, self.name, self._shell) if container else None

    def interpreters(self) -> list[str]:
        """Return the Pythons to try for the agent: python3, and then the job's interpreter."""
        if self._config.is_local:
            return [sys.executable]
        return list(dict.fromkeys(["python3", self._config.python]))

    def start(self, argv: list[str]) -> Command:
        return self.transport.start(self.pct.command("exec", "--", *argv) if self.pct else argv)

    def install_hint(self, package: str) -> str:
        update = self.as_typed("apt-get", "update")  # a new container has no package lists
        clean = ["env", "-u", "TMPDIR"] if self.pct else []  # pct leaks one that dpkg cannot use
        install = self.as_typed(*clean, "apt-get", "install", "-y", package)
        return f"install it with: {update} && {install}"

    def as_typed(self, *argv: str) -> str:
        """Return what a person would type on the laptop to run this command on the host."""
        return self.as_typed_outside(*(self.pct.words("exec", "--", *argv) if self.pct else argv))

    def as_typed_outside(self, *argv: str) -> str:
        """Like `as_typed`, but outside the container. Over ssh, the line is quoted twice."""
        line = shlex.join(argv)
        if not self._shell:
            return line
        # sudo may ask for a password, except for pct, which dflashctl itself runs through it.
        terminal = " -t" if argv[0] == "sudo" and argv[1] != "pct" else ""
        return f"{self._shell}{terminal} {line if line == ' '.join(argv) else shlex.quote(line)}"

    def find_obstacle(self) -> HostError | None:
        """Look for what stops every command: the account's restrictions, or a frozen container."""
        if not self._target and not self.pct:
            return None
        files = self.pct.freezer_files if self.pct else []
        code, output, errors = self._ask(["sh", "-c", _PROBE, "sh", *files])
        if self.pct and any(f"{file}:1" in output for file in files):
            return self.pct.frozen()
        delivered = code is not None and 0 <= code < 255
        if self._target and delivered and "commands run here" not in output:
            answer = (output.strip() or errors.strip()).rpartition("\n")[2]
            return commands_refused(self._target, answer[:200])
        return None

    def explain_freeze(self) -> Frozen:
        """Return the error for a container that is known to be frozen. It costs a pct call."""
        assert self.pct
        return self.pct.frozen(self._ask(self.pct.command("config"))[1])

    def _ask(self, argv: list[str]) -> tuple[int | None, str, str]:
        """Run a short command outside the container. Return its exit code, stdout and stderr."""
        try:
            command = self.transport.start_beside(argv)
        except HostError:
            return None, "", ""
        timer = threading.Timer(_PROBE_TIMEOUT, command.abandon)
        timer.daemon = True
        timer.start()
        command.finish(timeout=0)
        output = b""
        with suppress(OSError):
            while chunk := command.read(_MAX_PROBE_OUTPUT):
                output = (output + chunk)[-_MAX_PROBE_OUTPUT:]
        code, errors = command.finish(timeout=1)
        late = timer.finished.is_set()
        timer.cancel()
        lines = map(clean_bytes, output.splitlines())
        return None if late else code, "\n".join(lines), clean_bytes(errors.strip().encode())

    def explain_route(self, code: int | None, errors: str) -> HostError | None:
        """Return the error for a command that ssh or pct failed to deliver, if that is the case."""
        return (
            (self.pct and self.pct.explain(errors))
            or self.transport.explain(code, errors)
            or self.explain_signal(code)
        )

    def explain_signal(self, code: int | None) -> HostError | None:
        """Return the error for a command in a container that ended with this code, by a signal."""
        if not self.pct or code not in _ENDED_BY:
            return None
        return HostError(
            f"dflashctl's process in {self._config.place} was ended by {_ENDED_BY[code]}",
            "once the container is up, see what became of the run with `dflashctl status`",
        )

    def explain(self, code: int | None, errors: str) -> HostError:
        """Return the error that explains why the agent did not start."""
        place = self._config.place
        if error := self.explain_route(code, errors):
            return error
        if old := re.search(f"{TOO_OLD}(.*)", errors):
            return NoPython(
                f"{place} has Python {old[1]}, and dflashctl needs 3.9 or later",
                "install a newer one, and point `python` in hosts.yaml at it",
            )
        if code == _NOT_FOUND:
            message = f"python3 is not installed in {place}"
            return PythonMissing(message, self.install_hint("python3"))
        if NOT_LINUX in errors:
            return HostError(f"{place} is not Linux", "jobs run on Linux only")
        return AgentFailed(
            f"python3 did not start in {place}: {errors.strip() or f'exit code {code}'}",
            f"check that this works: {self.as_typed('python3', '-V')}",
        )


def _ssh_transport(config: HostConfig, target: SshTarget, deadline: float) -> Transport:
    settings = config.settings
    needs_fabric = settings.password or os.name == "nt" or not shutil.which("ssh")
    if settings.transport == "openssh" or (settings.transport == "auto" and not needs_fabric):
        return OpenSsh(target, settings.connect_timeout)
    from dflashctl.host.ssh.fabric_ssh import FabricSsh

    password = expand(settings.password, "`password`") if settings.password else None
    # fabric connects before there is a command that the watchdog could abandon.
    timeout = min(settings.connect_timeout, max(1, deadline - time.monotonic()))
    return FabricSsh(target, timeout, password)
