"""Choose the file that declares a project's environment, and read it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dflashctl.agent.common.errors import UsageError
from dflashctl.project.conda_file import add_conda_file
from dflashctl.project.requirements import Reader, Requirements
from dflashctl.project.uv_lock import add_uv_lock

# Without --from, the first of these that the project has is read.
USUAL = ("requirements.txt", "uv.lock", "environment.yml", "environment.yaml", "pyproject.toml")


def read_requirements(
    root: Path,
    files: Sequence[Path] = (),
    extras: Sequence[str] = (),
    groups: Sequence[str] = (),
    conda: bool = True,
) -> Requirements:
    """Read `files` or the project's own, and add extras and dependency groups of pyproject.toml.

    With `conda` false, the project's own environment.yml is passed over.
    """
    reader = Reader(root)
    found = reader.found
    usual = [] if files else _usual_files(root, conda)
    for path in files or usual[:1]:
        if path.name == "uv.lock":
            add_uv_lock(reader, path, extras, groups)
            extras = groups = ()
        elif _is_yaml(path):
            add_conda_file(reader, path)
        elif path.suffix.lower() == ".toml":
            reader.add_project(path, extras, found.lines)
            reader.add_groups(path, groups, found.lines)
            extras = groups = ()
        else:
            reader.add_file(path, found.lines, ())
    if extras:
        reader.add_project(root / "pyproject.toml", extras, found.lines)
    if groups:
        reader.add_groups(root / "pyproject.toml", groups, found.lines)
    for name in (path.name for path in usual[1:]):
        if name not in (*found.sources, "pyproject.toml"):
            found.notes.append(
                f"{name} is not used, since {usual[0].name} comes first: --from {name} uses it"
            )
    found.lines = list(dict.fromkeys(found.lines))
    if all(line.startswith("-") and not line.startswith("-r ") for line in found.lines):
        found.lines = []  # options alone ask for nothing
    return found


def _usual_files(root: Path, conda: bool) -> list[Path]:
    paths = [root / name for name in USUAL if os.path.lexists(root / name)]
    # Another program's settings may have conda's name, as those of an RL environment do.
    paths = [p for p in paths if not _is_yaml(p) or (conda and _lists_dependencies(root, p))]
    for path in filter(_is_yaml, paths[1:]):
        with suppress(UsageError):
            if paths[0].name in read_requirements(root, [path]).sources:
                return [path, *(other for other in paths if other != path)]
    return paths


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yml", ".yaml")


def _lists_dependencies(root: Path, path: Path) -> bool:
    return path.is_file() and "dependencies" in Reader(root).read(path).lower()
