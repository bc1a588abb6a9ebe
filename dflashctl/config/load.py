"""Find hosts.yaml, check all of it, and pick one host."""

import difflib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from dflashctl.agent.errors import UsageError
from dflashctl.config.settings import Settings
from dflashctl.config.yaml_file import Location, YamlFile

_EXAMPLE = "a small one is:\n  command: python train.py\n  hosts:\n    local: {}"


@dataclass(frozen=True)
class HostConfig:
    """One host's settings, with the defaults that depend on its kind."""

    name: str
    root: Path
    settings: Settings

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
    def place(self) -> str:
        """Such as `container 200 on root@pve.example.com`."""
        machine = self.settings.ssh or "this machine"
        container = self.settings.container
        return f"container {container} on {machine}" if container else machine


class _NoConfig(UsageError):
    """No hosts.yaml was named, and none was found."""


class _NoDefault(UsageError):
    """There are several hosts, and none was picked."""


def load_host(config: Path | None = None, host: str | None = None) -> HostConfig:
    file = YamlFile(_find(config))
    hosts, default = _read(file)
    name = host or os.environ.get("DFLASHCTL_HOST") or default
    if not name and len(hosts) > 1:
        raise _NoDefault(
            f"{file.path} has several hosts: {', '.join(hosts)}",
            "pick one with -H, DFLASHCTL_HOST, or `default` in the file",
        )
    return _choose(file, hosts, name or next(iter(hosts)))


def load_host_if_any(config: Path | None = None, host: str | None = None) -> HostConfig | None:
    """For a command that works without one. Of several hosts, the first will do."""
    try:
        return load_host(config, host)
    except _NoDefault:
        return load_hosts(config)[0]
    except _NoConfig:
        if host:
            raise
        return None


def load_hosts(config: Path | None = None, names: Sequence[str] = ()) -> list[HostConfig]:
    """Those that are named, else all."""
    file = YamlFile(_find(config))
    hosts, _ = _read(file)
    return [_choose(file, hosts, name) for name in dict.fromkeys(names or hosts)]


def _read(file: YamlFile) -> tuple[dict[str, Settings], str | None]:
    """Every host's settings, and the default host."""
    top = _mapping(file, (), file.data)
    default, listed = top.pop("default", None), _mapping(file, ("hosts",), top.pop("hosts", None))
    _validate(file, (), top)
    if not listed:
        raise UsageError(f"{file.where(('hosts',))}: `hosts` names no host", _EXAMPLE)
    hosts = {name: _host_settings(file, name, top, own) for name, own in listed.items()}
    if default is not None and str(default) not in hosts:
        where = file.where(("default",))
        raise UsageError(f"{where}: there is no host {default!r}", _suggest(str(default), hosts))
    return hosts, None if default is None else str(default)


def _choose(file: YamlFile, hosts: dict[str, Settings], name: str) -> HostConfig:
    if name not in hosts:
        raise UsageError(f"{file.path} has no host {name!r}", _suggest(name, hosts))
    chosen = HostConfig(name, file.path.parent.resolve(), hosts[name])
    if (
        chosen.is_local
        and (chosen.root / os.path.expanduser(chosen.workspace)).resolve() == chosen.root
    ):
        where = file.where(("hosts", name, "workspace"))
        raise UsageError(f"{where}: the workspace is the project root", "name a folder of its own")
    return chosen


def _find(config: Path | None) -> Path:
    if named := config or os.environ.get("DFLASHCTL_CONFIG"):
        return Path(os.path.expanduser(named))
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current folder was deleted", "change to the project's") from None
    for folder in (here, *here.parents):
        if (folder / "hosts.yaml").is_file():
            return folder / "hosts.yaml"
    raise _NoConfig(
        f"there is no hosts.yaml in {here} or above it",
        f"name one with --config, or write one; {_EXAMPLE}",
    )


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
    """A key with no value takes its default."""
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
                keys = [*known, *([] if location else ["default", "hosts"])]
                problems.append(f"{where}: unknown key {key!r}; {_suggest(key, keys)}")
            else:
                problems.append(f"{where}: {key}: {error['msg'].removeprefix('Value error, ')}")
        raise UsageError("\n".join(problems), "docs/hosts.md describes every setting") from None


def _suggest(wrong: str, names: Iterable[str]) -> str:
    return f"the nearest is {difflib.get_close_matches(wrong.lower(), list(names), 1, 0)[0]!r}"
