"""Choose a workspace and a tmux session for a new project that no other project has."""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import DflashctlError
from dflashctl.config.load import HostConfig, load_hosts
from dflashctl.config.settings import Settings
from dflashctl.host.connection import Host

_USUAL_SESSION = Settings.model_fields["session"].default
_MAX_NAME_LENGTH = 30


class FreePlace(NamedTuple):
    workspace: str | None  # None stands for the default
    session: str


def named_place(config: HostConfig) -> FreePlace:
    """Name both after the project. Outside a container, the default workspace already is."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", config.project).strip("-")[:_MAX_NAME_LENGTH]
    if name != config.project or name == _USUAL_SESSION:
        checksum = zlib.crc32(config.project.encode(errors="replace")) & 0xFFFF
        name = f"{name or 'project'}-{checksum:04x}"
    return FreePlace(f"/workspace/projects/{name}" if config.settings.container else None, name)


def find_place(config: HostConfig, notice: Callable[[str], None]) -> FreePlace:
    """Take a container's default workspace if the host says that no other project has it."""
    named = named_place(config)
    if not named.workspace:
        return named
    try:
        settings = config.settings.model_copy(update={"workspace": named.workspace})
        with Host(replace(config, settings=settings), notice) as host:
            if host.request(requests.RELEASES, 1):  # a colleague has already put it there
                return named
        with Host(config, notice) as host:
            host.request(requests.RELEASES, 0)  # a workspace refuses other projects
    except DflashctlError as error:
        notice(f"{error.message}, so this project gets {named.workspace}")
        return named
    return FreePlace(None, _USUAL_SESSION)


def earlier_place(file: Path, config: HostConfig) -> FreePlace | None:
    """Return what a hosts.yaml that is being replaced has for this host, where its runs are."""
    with suppress(DflashctlError):
        for old in load_hosts(file) if file.is_file() else ():
            if (old.place, old.project) == (config.place, config.project):
                return FreePlace(old.settings.workspace, old.settings.session)
    return None
