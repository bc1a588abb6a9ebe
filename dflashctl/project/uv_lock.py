"""Gather the files that `uv sync` needs on a host that has none of the project's code."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dflashctl.agent.common.errors import UsageError
from dflashctl.project.requirements import Reader

_RELOCK = "run `uv lock`, or name another file with --from"
_FOLDERS = ("editable", "directory", "virtual")  # the kinds of `source` that are a folder of code


def add_uv_lock(reader: Reader, path: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
    found, name, root = reader.found, reader.name(path), Path(os.path.abspath(path.parent))
    packages = _packages(reader, path)
    pyproject = root / "pyproject.toml"
    if not pyproject.is_file():
        raise UsageError(f"{name} has no pyproject.toml beside it", _RELOCK)
    own = {}
    for package, _, source in packages:
        for kind, place in source.items():
            found.needs_git |= kind == "git"
            if kind in _FOLDERS and not place.startswith("/"):
                own[package] = Path(os.path.abspath(root / place))
            elif kind in ("path", "registry") and not re.match(r"/|\w+://", place):
                raise UsageError(
                    f"{name}: {package} comes from {place}, a path on this machine, "
                    "and uv runs on the host",
                    "name it by a URL or by its absolute path on the host, and run `uv lock`\n"
                    "or use pip, without the pins: --from pyproject.toml",
                )
    found.listed += _direct_pins(reader, pyproject, extras, groups, packages, own)
    found.notes += [
        f"{package} is the project's own code, which `deploy` sends and uv does not install: "
        f"add {reader.name(folder / 'src' if (folder / 'src').is_dir() else folder)} to PYTHONPATH "
        "under `env` in hosts.yaml"
        for package, folder in own.items()
        if folder != root
    ]
    projects = [folder / "pyproject.toml" for folder in dict.fromkeys([root, *own.values()])]
    wanted = [root / "uv.lock", *projects, root / "uv.toml", root / ".python-version"]
    sent = [file for file in wanted if file.is_file()]
    top = os.path.commonpath([root, *(file.parent for file in sent)])
    reader.hand_to(
        "uv",
        {file.relative_to(top).as_posix(): reader.read(file) for file in sent},
        root.relative_to(top).as_posix(),
        [
            *(f"--extra={extra}" for extra in extras),
            *(f"--group={group}" for group in groups),
            *(f"--no-install-package={package}" for package in own),
        ],
    )
    assert found.tool
    if dynamic := [file for file in projects if not _is_static(reader, file)]:
        found.tool["check"] = False
        found.notes.append(
            f"{name} is used as it is: uv cannot check it without building "
            f"{reader.name(dynamic[0].parent)}, so run `uv lock --check` yourself"
        )


def _packages(reader: Reader, path: Path) -> list[tuple[str, str, dict[str, str]]]:
    """Return the name, version and source of each package in the lock."""
    lock = reader.read_toml(path, _RELOCK)
    try:
        return [
            (str(one["name"]), one.get("version"), {k: str(v) for k, v in one["source"].items()})
            for one in lock["package"]
        ]
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{reader.name(path)} is not a lock file of uv", _RELOCK) from None


def _direct_pins(
    reader: Reader,
    pyproject: Path,
    extras: Sequence[str],
    groups: Sequence[str],
    packages: list[tuple[str, str, dict[str, str]]],
    own: dict[str, Path],
) -> list[str]:
    """Return what the project itself asks for, at the locked versions, for the plan to show."""
    data = reader.read_toml(pyproject)
    known = list(_table(data, "dependency-groups"))
    default = _table(_table(data, "tool"), "uv").get("default-groups", ["dev"])
    usual = [group for group in known if not isinstance(default, list) or group in default]
    lines: list[str] = []
    Reader(reader.root).add_project(pyproject, extras, lines)  # its notes would be about pip
    reader.add_groups(pyproject, [*usual, *groups], lines)
    pins = []
    for name in dict.fromkeys(canonicalize_name(Requirement(line).name) for line in lines):
        versions = [f"{name}=={version}" for one, version, _ in packages if one == name]
        if name not in own:
            pins.append(" or ".join(versions) or f"{name}, which is not in the lock")
    return pins


def _is_static(reader: Reader, pyproject: Path) -> bool:
    """Whether uv can learn a project's dependencies without building it."""
    if not pyproject.is_file():
        return False
    data = reader.read_toml(pyproject)
    if "project" not in data:
        return "build-system" not in data
    return "dependencies" not in str(_table(data, "project").get("dynamic"))


def _table(data: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := data.get(key), dict) else {}
