"""Query the machine outside the container: its user, and on Proxmox its containers."""

import re
import shlex
from typing import NamedTuple, TypedDict

from dflashctl.agent.common.errors import HostError
from dflashctl.host.machine import Machine
from dflashctl.host.proxmox.pct import Pct, explain_access
from dflashctl.host.shell.scripts import IS_PROXMOX, ScriptResult, run_outside

_SURVEY = f"""
echo "user=$(id -un)"; echo "uid=$(id -u)"
{IS_PROXMOX} && echo proxmox=yes
for d in /dev/nvidia*; do test -c "$d" && echo "device=$d"; done
"""
_ROW = re.compile(r"(\d+) +(\w+) +(?:(\S+) +)?(\S+) *")


class Node(NamedTuple):
    user: str
    is_root: bool
    is_proxmox: bool
    nvidia_devices: list[str]


class Container(TypedDict):
    id: int
    status: str
    lock: str | None
    name: str


def survey_node(machine: Machine) -> Node:
    answer = run_outside(machine, _SURVEY)
    return Node(
        answer.value("user"),
        answer.value("uid") == "0",
        bool(answer.value("proxmox")),
        answer.values("device"),
    )


def list_containers(machine: Machine, sudo: bool) -> list[Container]:
    answer = run_outside(machine, "sudo -n pct list" if sudo else "pct list")
    _require_success(machine, answer, "list")
    return [
        {"id": int(row[1]), "status": row[2], "lock": row[3], "name": row[4]}
        for row in map(_ROW.fullmatch, answer.lines)
        if row
    ]


def container_config(machine: Machine, pct: Pct) -> dict[str, str] | None:
    """Return the container's Proxmox config, or None if this node has no such container."""
    answer = run_outside(machine, shlex.join(pct.command("config")))
    if re.search(r"^Configuration file '.*' does not exist", answer.text, re.MULTILINE):
        return None
    _require_success(machine, answer, "config")
    return dict(re.findall(r"^([\w.]+): (.*)", answer.text, re.MULTILINE))


def container_state(machine: Machine, pct: Pct) -> str:
    answer = run_outside(machine, shlex.join(pct.command("status")))
    _require_success(machine, answer, "status")
    found = re.search(r"^status: (\w+)", answer.text, re.MULTILINE)
    return found[1] if found else "unknown"


def node_of(machine: Machine, container: int) -> str | None:
    """Return the cluster node that holds the container. Only root can read that."""
    script = (
        f'for f in /etc/pve/nodes/*/lxc/{container}.conf; do test -e "$f" && echo "at=$f"; done'
    )
    path = run_outside(machine, script).value("at")
    return path.split("/")[4] if path else None


def _require_success(machine: Machine, answer: ScriptResult, verb: str) -> None:
    if answer.code != 0:
        raise explain_access(answer.text, machine.name) or HostError(
            f"pct {verb} failed on {machine.name}: {answer.text or f'exit code {answer.code}'}",
            f"check that this works: {machine.as_typed_outside('pct', 'list')}",
        )
