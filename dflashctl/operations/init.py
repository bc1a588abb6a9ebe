"""`init`: write a new hosts.yaml, its schema, and on request the bundled trainer."""

import os
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from pydantic import ValidationError

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.files import nearest_existing, replacing, unused_path
from dflashctl.agent.common.text import some
from dflashctl.config.load import HostConfig
from dflashctl.config.schema import SCHEMA_FILE, TITLE
from dflashctl.config.settings import Settings
from dflashctl.config.template import hosts_yaml
from dflashctl.host.connection import Host
from dflashctl.host.proxmox import node
from dflashctl.host.shell.pythons import Python, find_pythons
from dflashctl.operations.free_place import FreePlace, earlier_place, named_place
from dflashctl.operations.setup import default_python
from dflashctl.project.bundled_trainer import bundled_trainer
from dflashctl.project.declared import USUAL

DEFAULT_RECIPE = "smollm2"


@dataclass(frozen=True)
class InitOptions:
    path: Path = Path("hosts.yaml")
    name: str | None = None
    ssh: str | None = None
    ssh_config: str | None = None
    container: int | None = None
    sudo: bool = False
    python: str | None = None
    command: str | None = None
    recipe: str | None = None  # if set, the trainer is copied too
    force: bool = False
    place: FreePlace | None = None  # if the host was asked


class Initialized(TypedDict):
    config: str
    host: str | None
    written: list[str]
    saved: list[str]  # the copies of what was replaced
    notes: list[str]
    next: list[str]


class Proxmox(TypedDict):
    sudo: bool
    containers: list[node.Container]


def draft(options: InitOptions) -> HostConfig:
    """Return the host that these options describe, validated as hosts.yaml would be."""
    keys = ("ssh", "ssh_config", "container", "sudo", "python", "command")
    try:
        settings = Settings.model_validate({key: getattr(options, key) for key in keys})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        flag = f"--{error['loc'][0]}".replace("_", "-")
        problem = error["msg"].removeprefix("Value error, ")
        raise UsageError(f"{flag}: {problem}", "see dflashctl init --help") from None
    name = options.name or ("lab" if settings.ssh or settings.container else "local")
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(f"{name!r} cannot name a host", "use letters, digits and _ . -")
    return HostConfig(name, _target(options).parent, settings)


def check_can_write(options: InitOptions) -> None:
    """Raise any error that would stop `init`, before the user is asked anything."""
    draft(options)
    target = _target(options)
    if os.path.lexists(target) and not options.force:
        raise CheckFailed(f"{target} exists", "edit it; or --force replaces it, and keeps a copy")
    _conflicts(target.parent, _contents(options)[0], options.force)


def find_containers(options: InitOptions, notice: Callable[[str], None]) -> Proxmox | None:
    """Return the machine's containers, or None if it is not a Proxmox node."""
    with Host(draft(replace(options, container=None)), notice) as host:
        found = node.survey_node(host.machine)
        if not found.is_proxmox:
            return None
        sudo = options.sudo or not found.is_root
        return {"sudo": sudo, "containers": node.list_containers(host.machine, sudo)}


def list_pythons(options: InitOptions, notice: Callable[[str], None]) -> list[Python]:
    config = draft(options)
    with Host(config, notice) as host:
        return find_pythons(host.machine, str(config.root) if config.is_local else None)


def init(options: InitOptions) -> Initialized:
    """Write the files without connecting. Write nothing if any existing file is in the way."""
    check_can_write(options)
    files, result = _contents(options)
    _write(_target(options).parent, files, options.force, result)
    return result


def refresh_schema(path: Path, force: bool = False) -> Initialized:
    """Write only the schema, beside this hosts.yaml."""
    target = _target(InitOptions(path))
    result = _nothing_yet(target, None)
    result["notes"].append(
        f"editors find it by this first line: # yaml-language-server: $schema=./{SCHEMA_FILE.name}"
    )
    _write(target.parent, {SCHEMA_FILE.name: SCHEMA_FILE.read_bytes()}, force, result)
    return result


def _target(options: InitOptions) -> Path:
    try:
        target = Path(os.path.abspath(os.path.expanduser(options.path)))
    except FileNotFoundError:
        raise UsageError("the current folder was deleted", "change to the project's") from None
    return target / "hosts.yaml" if os.path.isdir(target) else target


def _nothing_yet(target: Path, host: str | None) -> Initialized:
    return Initialized(config=str(target), host=host, written=[], saved=[], notes=[], next=[])


def _contents(options: InitOptions) -> tuple[dict[str, bytes], Initialized]:
    config, target = draft(options), _target(options)
    result = _nothing_yet(target, config.name)
    files: dict[str, bytes] = {}
    command, smoke, setup, sent = options.command, None, "dflashctl setup", []
    if options.recipe:
        bundled = bundled_trainer(options.recipe)
        files |= bundled.files
        result["notes"] += _notes_on_older_copy(config.root, files)
        name = "requirements.txt"
        theirs = any((config.root / usual).exists() for usual in USUAL)
        if theirs and _read(config.root / name) != bundled.requirements:
            name = "requirements-trainer.txt"
            setup += f" --from {name}"
        files[name] = bundled.requirements
        train = f"python -m trainer train --config {bundled.recipe}"
        if command:
            # It may run another recipe, or none, and a test of this one would then prove nothing.
            result["notes"].append(f"to test each release first, set `smoke: {train} --smoke`")
        else:
            command, smoke, sent = train, f"{train} --smoke", ["trainer/", "examples/"]
        if bundled.missing_data:
            note = f"{bundled.recipe} trains on {bundled.missing_data}: make that first, as it says"
            if smoke:
                note += "; `smoke` sees it only behind `links`, so until then pass --no-smoke"
            result["notes"].append(note)
    elif not command and (config.root / "train.py").is_file():
        command = "python train.py"
    if not command:
        result["notes"].append(f"set `command` in {target.name}, or give it to launch after --")
    update = {
        "command": command,
        "smoke": smoke,
        "python": options.python or default_python(config),
    }
    place = earlier_place(target, config) or options.place or named_place(config)
    text = hosts_yaml(
        config.name, config.settings.model_copy(update=update | place._asdict()), sent
    )
    # hosts.yaml comes last, so that an init that failed can be run again.
    files |= {SCHEMA_FILE.name: SCHEMA_FILE.read_bytes(), target.name: text.encode()}
    result["next"] = [setup, "dflashctl doctor", "dflashctl launch --deploy --tag first"]
    return files, result


def _notes_on_older_copy(root: Path, files: Container[str]) -> Iterator[str]:
    """Name what an older copy of the trainer leaves behind. It may hold edits, so it stays."""
    present = sorted(path.relative_to(root).as_posix() for path in root.glob("trainer/**/*.py"))
    left = [path for path in present if path not in files]
    if hidden := [path for path in left if f"{path.removesuffix('.py')}/__init__.py" in files]:
        yield f"a package of the same name now hides {some(hidden)}: move your edits into it"
    if others := [path for path in left if path not in hidden]:
        yield f"this version of the trainer has no {some(others)}: delete any that are not yours"


def _conflicts(root: Path, files: dict[str, bytes], force: bool) -> list[str]:
    """Return the existing files that would lose content. An older schema of ours is not one."""
    for name in files:
        path = root / name
        if os.path.isdir(path) or not nearest_existing(path.parent).is_dir():
            raise CheckFailed(
                f"cannot write {path}: it is a directory, or its parent is a file",
                "move it away, and run init again",
            )
    present = {name: _read(root / name) for name in files if os.path.lexists(root / name)}
    if f'"title": "{TITLE}"'.encode() in (present.get(SCHEMA_FILE.name) or b""):
        del present[SCHEMA_FILE.name]
    conflicts = [name for name, data in present.items() if data != files[name]]
    if conflicts and not force:
        raise CheckFailed(
            f"in {root}, init would replace {some(conflicts)}",
            "move them away; or --force replaces them, and keeps a copy of each",
        )
    return conflicts


def _write(root: Path, files: dict[str, bytes], force: bool, result: Initialized) -> None:
    conflicts = _conflicts(root, files, force)
    for name, data in files.items():
        path = root / name
        if _read(path) == data:
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, 0o666) as file:
                file.write(data)
                file.flush()
                if name in conflicts:
                    copy = path.rename(unused_path(path.parent, path.name, ".bak"))
                    result["saved"].append(copy.relative_to(root).as_posix())
        except OSError as error:
            raise UsageError(
                f"cannot write {path}: {error.strerror}", "correct that, and run init again"
            ) from None
        result["written"].append(name)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
