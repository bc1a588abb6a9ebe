"""Checks of the way from the laptop to the host's Python: variables, ssh, pct and container."""

import shlex

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import HostError, UsageError
from dflashctl.agent.common.text import count
from dflashctl.config.variables import expand
from dflashctl.host.machine import PythonMissing
from dflashctl.host.proxmox import node
from dflashctl.host.proxmox.pct import Frozen
from dflashctl.host.ssh.errors import AuthError, BadHostKey
from dflashctl.operations.doctor.context import CheckResult, Checkup

_NO_SSH = CheckResult("skipped", "the host is this machine")
_NO_CONTAINER = CheckResult("skipped", "the host has no `container`")


def variables(checkup: Checkup) -> CheckResult:
    missing = []
    for name, value in checkup.host.config.settings.env.items():
        try:
            checkup.job["env"][name] = expand(value, f"`env` {name}")
        except UsageError as error:
            missing.append(error)
    if missing:
        messages, hints = zip(*((error.message, error.hint) for error in missing), strict=True)
        return CheckResult("error", "; ".join(messages), "\n".join(hints))
    return CheckResult("ok", f"{count(len(checkup.job['env']), 'variable')} for the job")


def ssh(checkup: Checkup) -> CheckResult:
    """Connect once. The result also answers the next two checks."""
    try:
        checkup.node = node.survey_node(checkup.host.machine)
    except AuthError as error:
        checkup.ssh_failure = error
    destination = checkup.host.config.settings.ssh
    return CheckResult("ok", f"{destination} answers") if destination else _NO_SSH


def host_key(checkup: Checkup) -> CheckResult:
    if isinstance(checkup.ssh_failure, BadHostKey):
        raise checkup.ssh_failure
    return CheckResult("ok", "it is known") if checkup.host.config.settings.ssh else _NO_SSH


def login(checkup: Checkup) -> CheckResult:
    if checkup.ssh_failure:
        raise checkup.ssh_failure
    assert checkup.node
    if not checkup.host.config.settings.ssh:
        return _NO_SSH
    return CheckResult("ok", f"as {checkup.node.user}")


def pct(checkup: Checkup) -> CheckResult:
    machine = checkup.host.machine
    if not machine.pct:
        return _NO_CONTAINER
    try:
        checkup.container = node.container_config(machine, machine.pct)
    except HostError as error:
        assert checkup.node
        error.hint = error.hint.replace("USER ALL=", f"{checkup.node.user} ALL=")
        raise
    return CheckResult(
        "ok", "it runs through sudo" if checkup.host.config.settings.sudo else "it runs"
    )


def container(checkup: Checkup) -> CheckResult:
    machine, number = checkup.host.machine, checkup.host.config.settings.container
    if not machine.pct or not number:
        return _NO_CONTAINER
    if checkup.container is None:
        if other := node.node_of(machine, number):
            return CheckResult(
                "error",
                f"container {number} is on the node {other}, and pct reaches only its own node's",
                f"set `ssh` in hosts.yaml to the address of {other}",
            )
        fix = (
            f"correct `container` in hosts.yaml; these are there: {checkup.outside('pct', 'list')}"
        )
        return CheckResult("error", f"there is no container {number} on {machine.name}", fix)
    name = f"container {number} ({checkup.container.get('hostname', 'unnamed')})"
    state = node.container_state(machine, machine.pct)
    if state != "running":
        return CheckResult("error", f"{name} is {state}", checkup.pct("start"))
    if isinstance(machine.find_obstacle(), Frozen):  # pct calls it running
        raise machine.explain_freeze()
    if lock := checkup.container.get("lock"):
        fix = f"wait for that task; if none is running: {checkup.pct('unlock')}"
        return CheckResult("warning", f"{name} is running, and locked for {lock}", fix)
    return CheckResult("ok", f"{name} is running")


def python3(checkup: Checkup) -> CheckResult:
    try:
        return CheckResult("ok", checkup.ask(requests.AGENT_PYTHON))
    except PythonMissing as error:
        return CheckResult("error", error.message, checkup.install("python3"))


def hostname(checkup: Checkup) -> CheckResult:
    found = checkup.ask(requests.HOSTNAME)
    if found["resolves"]:
        return CheckResult("ok", found["name"])
    script = f"echo 127.0.1.1 {shlex.quote(found['name'])} >> /etc/hosts"
    message = f"the name {found['name']} has no address, so `torchrun --standalone` waits for ever"
    return CheckResult("warning", message, checkup.as_root("sh", "-c", script))
