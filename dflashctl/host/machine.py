"""Run commands on a host: this machine or one over ssh, or a container on either."""

import os
import re
import shlex
import shutil
import sys

from dflashctl.agent.bootstrap import NOT_LINUX, TOO_OLD
from dflashctl.agent.common.errors import HostError
from dflashctl.config.load import HostConfig
from dflashctl.config.values import Destination
from dflashctl.config.variables import expand
from dflashctl.host.proxmox.pct import Pct
from dflashctl.host.ssh.config import SshTarget
from dflashctl.host.ssh.openssh import OpenSsh
from dflashctl.host.transport import Command, Local, Transport

_NOT_FOUND = 127


class AgentFailed(HostError):
    """The host was reached, but the agent did not start there, or it crashed."""


class NoPython(AgentFailed):
    """This interpreter cannot run the agent, though another may."""


class PythonMissing(NoPython):
    """This interpreter does not exist."""


class Machine:
    def __init__(self, config: HostConfig) -> None:
        self._config = config
        settings = config.settings
        self.transport: Transport = Local()
        self._shell, self.name = "", "this machine"
        if settings.ssh:
            file = settings.ssh_config and config.root / os.path.expanduser(settings.ssh_config)
            target = SshTarget.resolve(Destination.parse(settings.ssh), file or None)
            self.transport = _ssh_transport(config, target)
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
        return f"install it with: {self.as_typed('apt-get', 'install', '-y', package)}"

    def as_typed(self, *argv: str) -> str:
        """Return what a person would type on the laptop to run this command on the host."""
        return self.as_typed_outside(*(self.pct.words("exec", "--", *argv) if self.pct else argv))

    def as_typed_outside(self, *argv: str) -> str:
        """Like `as_typed`, but outside the container. Over ssh, the line is quoted twice."""
        line = shlex.join(argv)
        if not self._shell:
            return line
        return f"{self._shell} {line if line == ' '.join(argv) else shlex.quote(line)}"

    def explain_route(self, code: int | None, errors: str) -> HostError | None:
        """Return the error for a command that ssh or pct failed to deliver, if that is the case."""
        return (self.pct and self.pct.explain(errors)) or self.transport.explain(code, errors)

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


def _ssh_transport(config: HostConfig, target: SshTarget) -> Transport:
    settings = config.settings
    needs_fabric = settings.password or os.name == "nt" or not shutil.which("ssh")
    if settings.transport == "openssh" or (settings.transport == "auto" and not needs_fabric):
        return OpenSsh(target, settings.connect_timeout)
    from dflashctl.host.ssh.fabric_ssh import FabricSsh

    password = expand(settings.password, "`password`") if settings.password else None
    return FabricSsh(target, settings.connect_timeout, password)
