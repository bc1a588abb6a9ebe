"""The commands on the Proxmox host that give a folder to an unprivileged container."""

import re
import shlex
from contextlib import suppress
from pathlib import PurePosixPath

from dflashctl.agent.common.errors import HostError, UnmappedOwner
from dflashctl.config.settings import Settings
from dflashctl.host.machine import Machine
from dflashctl.host.proxmox.node import container_config


def ownership_hint(machine: Machine, settings: Settings, error: UnmappedOwner) -> str:
    """Return the error's hint with commands that can be typed on the laptop, if pct is in reach."""
    if not machine.pct:
        return error.hint
    config = None
    with suppress(HostError):  # the folder can be reached without it
        config = container_config(machine, machine.pct)
    if source := bind_source(config or {}, error.path):
        commands = [[*command, source] for command in error.commands]
    else:  # the host has no path of its own to a volume
        path = f"/proc/$(lxc-info -n {settings.container} -pH)/root{shlex.quote(error.path)}"
        commands = [["sh", "-c", f"{shlex.join(command)} {path}"] for command in error.commands]
    sudo = ["sudo"] if settings.sudo else []
    typed = " && ".join(machine.as_typed_outside(*sudo, *command) for command in commands)
    return f"give it to the container: {typed}"


def bind_source(config: dict[str, str], path: str) -> str | None:
    """Return the Proxmox host's path for a path in the container, if a bind mount holds it."""
    inside, sources = PurePosixPath(path), {}
    for key, value in config.items():
        if re.fullmatch(r"mp\d+", key):
            parts = (part if "=" in part else f"volume={part}" for part in value.split(","))
            options = dict(part.split("=", 1) for part in parts)
            sources[PurePosixPath("/", options.get("mp", ""))] = options.get("volume", "")
    mount = next((folder for folder in (inside, *inside.parents) if folder in sources), None)
    if mount and re.match(r"/(?!dev/)", sources[mount]):
        return str(sources[mount] / inside.relative_to(mount))
    return None
