"""Find hosts.yaml, check all of it, and pick one host or group."""

import difflib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from dflashctl.agent.common.errors import UsageError
from dflashctl.config.settings import Settings
from dflashctl.config.variables import passed_secrets, secrets_in
from dflashctl.config.yaml_file import Location, YamlFile

MAX_MEMBERS = 128

_EXAMPLE = "a small one is:\n  command: python train.py\n  hosts:\n    local: {}"


@dataclass(frozen=True)
class HostConfig:
    """One host's settings, with the defaults that depend on the kind of host."""

    name: str
    root: Path
    settings: Settings
    group: str | None = None  # the group that the command named, if any
    file: Path | None = None  # the hosts.yaml that the command named, if any

    @property
    def is_local(self) -> bool:
        return not self.settings.ssh and not self.settings.container

    @property
    def project(self) -> str:
        return self.settings.project or self.root.name

    @property
    def workspace(self) -> str:
        if self.settings.workspace:
            return self.settings.workspace
        if self.settings.container:
            return "/workspace"
        return f"~/dflashctl/{self.project}" if self.settings.ssh else ".dflashctl"

    @property
    def python(self) -> str:
        return self.settings.python or (sys.executable if self.is_local else "python3")

    @property
    def secrets(self) -> list[str]:
        """The values that `env` and `--env NAME` take from the laptop's environment right now."""
        return [*secrets_in(self.settings.env.values()), *passed_secrets(self.root)]

    @property
    def place(self) -> str:
        """Where jobs run, such as `container 200 on root@pve.example.com`."""
        machine = self.settings.ssh or "this machine"
        container = self.settings.container
        return f"container {container} on {machine}" if container else machine


class Inventory:
    """The hosts and groups of one hosts.yaml, all validated."""

    def __init__(self, config: Path | None = None) -> None:
        file = self._file = YamlFile(find_config(config))
        self._named = config
        top = _mapping(file, (), file.data)
        default, groups = top.pop("default", None), top.pop("groups", None)
        listed = _mapping(file, ("hosts",), top.pop("hosts", None))
        _validate(file, (), top)
        if not listed:
            raise UsageError(f"{file.where(('hosts',))}: `hosts` names no host", _EXAMPLE)
        self.root = file.path.parent.resolve()
        self.hosts = {name: _host_settings(file, name, top, own) for name, own in listed.items()}
        self.groups = {
            name: self._members(name, members)
            for name, members in _mapping(file, ("groups",), groups).items()
        }
        self.names = [*self.hosts, *self.groups]
        self.default = None if default is None else str(default)
        if self.default is not None and self.default not in self.names:
            raise UsageError(
                f"{file.where(('default',))}: there is no host {default!r}",
                _suggest(self.default, self.names),
            )

    def pick(self, name: str | None = None, otherwise: str | None = None) -> list[HostConfig]:
        """Return the host that a command means, or the members of its group."""
        name = name or os.environ.get("DFLASHCTL_HOST") or self.default or otherwise
        if not name and len(self.hosts) > 1:
            raise UsageError(
                f"{self._file.path} has several hosts: {', '.join(self.names)}",
                "pick one with -H, DFLASHCTL_HOST, or `default` in the file",
            )
        if name in self.groups:
            return [self._host(member, name) for member in self.groups[name]]
        return [self._host(name or self.names[0], None)]

    def _host(self, name: str, group: str | None) -> HostConfig:
        if name not in self.hosts:
            raise UsageError(f"{self._file.path} has no host {name!r}", _suggest(name, self.names))
        host = HostConfig(name, self.root, self.hosts[name], group, self._named)
        workspace = self.root / os.path.expanduser(host.workspace)
        if host.is_local and workspace.resolve() == self.root:
            raise UsageError(
                f"{self._file.where(('hosts', name, 'workspace'))}: "
                "the workspace is the project root",
                "name a folder of its own",
            )
        return host

    def _members(self, group: str, members: object) -> list[str]:
        where = f"{self._file.where(('groups', group))}: the group {group!r}"
        if group in self.hosts:
            raise UsageError(f"{where} has the name of a host", "rename the host or the group")
        if not isinstance(members, list) or not 0 < len(members) <= MAX_MEMBERS:
            raise UsageError(
                f"{where} is not a list of 1 to {MAX_MEMBERS} hosts", f"write {group}: [a, b]"
            )
        places: dict[object, str] = {}
        for name in map(str, members):
            if name not in self.hosts:
                raise UsageError(f"{where} names no host {name!r}", _suggest(name, self.hosts))
            host = HostConfig(name, self.root, self.hosts[name])
            place = (host.place, host.settings.ssh_config, host.workspace)
            if place in places:
                raise UsageError(
                    f"{where} names one workspace twice, as {places[place]} and {name}",
                    "each member needs a machine or a container of its own",
                )
            places[place] = name
        return list(places.values())


def load_host_if_any(config: Path | None = None, host: str | None = None) -> HostConfig | None:
    """Return a host for a command that also works without hosts.yaml. Any host will do."""
    if not (host or _locate(config)):
        return None
    inventory = Inventory(config)
    return inventory.pick(host, otherwise=inventory.names[0])[0]


def load_hosts(config: Path | None = None, names: Sequence[str] = ()) -> list[HostConfig]:
    """Return the named hosts and the members of named groups, or all hosts if none is named."""
    inventory = Inventory(config)
    picked = (host for name in names or inventory.hosts for host in inventory.pick(name))
    return list({host.name: host for host in picked}.values())


def find_config(config: Path | None) -> Path:
    if found := _locate(config):
        return found
    hint = f"name one with --config, or write one with `dflashctl init`; {_EXAMPLE}"
    raise UsageError(f"there is no hosts.yaml in {Path.cwd()} or above it", hint)


def _locate(config: Path | None) -> Path | None:
    if named := config or os.environ.get("DFLASHCTL_CONFIG"):
        return Path(os.path.expanduser(named))
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current folder was deleted", "change to the project's") from None
    return next(filter(Path.is_file, (f / "hosts.yaml" for f in (here, *here.parents))), None)


def _host_settings(file: YamlFile, name: str, top: dict[str, object], data: object) -> Settings:
    location = ("hosts", name)
    own = _mapping(file, location, data)
    _validate(file, location, own)
    env = _mapping(file, (), top.get("env")) | _mapping(file, (), own.get("env"))
    settings = _validate(file, location, top | own | {"env": env})
    if settings.ssh and settings.password and settings.transport == "openssh":
        raise UsageError(
            f"{file.where((*location, 'password'))}: OpenSSH cannot be given a `password`",
            "set `transport: auto`, or remove `password` and let ssh ask",
        )
    return settings


def _mapping(file: YamlFile, location: Location, data: object) -> dict[str, object]:
    if data is not None and not isinstance(data, dict):
        raise UsageError(f"{file.where(location)}: expected `key: value` lines here", _EXAMPLE)
    return dict(data or {})


def _validate(file: YamlFile, location: Location, data: dict[str, object]) -> Settings:
    """Validate settings, naming the line of each error. A key with no value takes its default."""
    known = Settings.model_fields
    try:
        return Settings.model_validate(
            {k: v for k, v in data.items() if v is not None or k not in known}
        )
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            key, where = str(error["loc"][0]), file.where((*location, *error["loc"]))
            if error["type"] == "extra_forbidden":
                keys = [*known, *([] if location else ["default", "groups", "hosts"])]
                problems.append(f"{where}: unknown key {key!r}; {_suggest(key, keys)}")
            else:
                problems.append(f"{where}: {key}: {error['msg'].removeprefix('Value error, ')}")
        raise UsageError("\n".join(problems), "docs/hosts.md describes every setting") from None


def _suggest(wrong: str, names: Iterable[str]) -> str:
    return f"the nearest is {difflib.get_close_matches(wrong.lower(), list(names), 1, 0)[0]!r}"
