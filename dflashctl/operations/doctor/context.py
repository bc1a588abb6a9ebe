"""What the checks of one host share: its connection, and what earlier checks have learned."""

import shlex
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.host_facts import Cuda, Driver, Interpreter, Probe, Torch
from dflashctl.agent.common.messages import JobEnv
from dflashctl.agent.common.requests import R, Request
from dflashctl.host.connection import Host
from dflashctl.host.proxmox.node import Node

CheckState = Literal["ok", "warning", "error", "skipped"]


class CheckResult(NamedTuple):
    state: CheckState
    message: str
    fix: str | None = None


@dataclass
class Checkup:
    host: Host
    timeout: float
    job: JobEnv
    ssh_failure: HostError | None = None
    node: Node | None = None
    container: dict[str, str] | None = None  # its Proxmox config
    python: Interpreter | None = None
    driver: Driver | None = None
    has_gpu: bool = False
    cuda: Cuda | None = None
    torch: Torch | None = None
    states: dict[str, CheckState] = field(default_factory=dict)

    def ask(self, request: Request[Probe, R], target: str = "") -> R:
        return self.host.request(request, Probe(job=self.job, timeout=self.timeout, target=target))

    def inside(self, *argv: str) -> str:
        """Return what to type on the laptop to run a command where the jobs run."""
        return self.host.machine.as_typed(*argv)

    def outside(self, *argv: str) -> str:
        """Return what to type on the laptop to run a command as root outside the container."""
        sudo = ["sudo"] if self.node and not self.node.is_root else []
        return self.host.machine.as_typed_outside(*sudo, *argv)

    def pct(self, verb: str, *rest: str) -> str | None:
        machine = self.host.machine
        return machine.as_typed_outside(*machine.pct.words(verb, *rest)) if machine.pct else None

    def as_root(self, *argv: str) -> str:
        return self.inside(*argv) if self.host.machine.pct else self.outside(*argv)

    def dflashctl(self, command: str, *arguments: str) -> str:
        config = self.host.config
        file = ["--config", str(config.file)] if config.file else []
        return shlex.join(["dflashctl", command, *file, "-H", config.name, *arguments])

    def pip(self, *arguments: str) -> str:
        """Return a pip install that runs with the job's `env`, which may name the index."""
        assert self.python
        modules = [["pip", "install", *arguments]]
        if "pip" not in self.python["modules"]:  # as in an environment that uv made
            modules.insert(0, ["ensurepip"])
        python = self.python["path"]
        return " && ".join(self.dflashctl("exec", "--", python, "-m", *words) for words in modules)

    @property
    def setup(self) -> str:
        return self.dflashctl("setup")

    def apt(self, *arguments: str) -> str:
        """Return an apt-get install, after the update that a new container needs."""
        # pct exec leaks the Proxmox host's TMPDIR, on which the scripts of packages fail.
        clean = ["env", "-u", "TMPDIR"] if self.host.machine.pct else []
        install = self.as_root(*clean, "apt-get", "install", "-y", *arguments)
        return f"{self.as_root('apt-get', 'update')} && {install}"

    def install(self, *packages: str) -> str:
        by_hand = self.apt(*packages)
        if self.node and self.node.is_proxmox and not self.host.machine.pct:
            return by_hand  # setup refuses a Proxmox node
        # It also refuses to install the project's requirements into the system's Python.
        flags = [] if self.host.config.settings.python else ["--no-environment"]
        return f"{self.dflashctl('setup', *flags)}\nor by hand: {by_hand}"
