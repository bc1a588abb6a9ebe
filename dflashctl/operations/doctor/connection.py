"""From the laptop to a Python on the host: variables, ssh, pct and the container."""

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.text import count
from dflashctl.config.variables import expand
from dflashctl.host.machine import NoPython
from dflashctl.host.proxmox import node
from dflashctl.host.ssh.errors import Untrusted
from dflashctl.operations.doctor.context import Verdict, Visit

_NO_SSH = Verdict("skipped", "the host is this machine")
_NO_CONTAINER = Verdict("skipped", "the host has no `container`")


def variables(visit: Visit) -> Verdict:
    missing = []
    for name, value in visit.host.config.settings.env.items():
        try:
            visit.job["env"][name] = expand(value, f"`env` {name}")
        except UsageError as error:
            missing.append(error)
    if missing:
        messages, hints = zip(*((error.message, error.hint) for error in missing), strict=True)
        return Verdict("error", "; ".join(messages), "\n".join(hints))
    return Verdict("ok", f"{count(len(visit.job['env']), 'variable')} for the job")


def ssh(visit: Visit) -> Verdict:
    """One connection answers this check and the next two."""
    try:
        visit.node = node.look_at_node(visit.host.machine)
    except Untrusted as error:
        visit.ssh_failure = error
    destination = visit.host.config.settings.ssh
    return Verdict("ok", f"{destination} answers") if destination else _NO_SSH


def host_key(visit: Visit) -> Verdict:
    if visit.ssh_failure and visit.ssh_failure.message.startswith("the host key"):
        raise visit.ssh_failure
    return Verdict("ok", "it is known") if visit.host.config.settings.ssh else _NO_SSH


def login(visit: Visit) -> Verdict:
    if visit.ssh_failure:
        raise visit.ssh_failure
    assert visit.node
    return Verdict("ok", f"as {visit.node.user}") if visit.host.config.settings.ssh else _NO_SSH


def pct(visit: Visit) -> Verdict:
    machine = visit.host.machine
    if not machine.pct:
        return _NO_CONTAINER
    visit.container = node.container_config(machine, machine.pct)
    return Verdict("ok", "it runs through sudo" if visit.host.config.settings.sudo else "it runs")


def container(visit: Visit) -> Verdict:
    machine, number = visit.host.machine, visit.host.config.settings.container
    if not machine.pct or not number:
        return _NO_CONTAINER
    if visit.container is None:
        if other := node.node_of(machine, number):
            return Verdict(
                "error",
                f"container {number} is on the node {other}, and pct reaches only its own node's",
                f"set `ssh` in hosts.yaml to the address of {other}",
            )
        fix = f"correct `container` in hosts.yaml; these are there: {visit.outside('pct', 'list')}"
        return Verdict("error", f"there is no container {number} on {machine.name}", fix)
    name = f"container {number} ({visit.container.get('hostname', 'unnamed')})"
    state = node.container_state(machine, machine.pct)
    if state != "running":
        return Verdict("error", f"{name} is {state}", visit.pct("start"))
    if lock := visit.container.get("lock"):
        fix = f"wait for that task; if none is running: {visit.pct('unlock')}"
        return Verdict("warning", f"{name} is running, and locked for {lock}", fix)
    return Verdict("ok", f"{name} is running")


def python3(visit: Visit) -> Verdict:
    try:
        return Verdict("ok", visit.ask("agent"))
    except NoPython as error:
        if "is not installed" not in error.message:
            raise
        return Verdict("error", error.message, visit.install("python3"))
