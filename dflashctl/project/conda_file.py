"""Divide an environment.yml between conda and pip.

Its pip section may lead to files of the laptop, so that is read like a requirements file.
"""

import re
from pathlib import Path

import yaml

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.text import some
from dflashctl.config.yaml_file import YamlFile
from dflashctl.project.requirements import Reader


def add_conda_file(reader: Reader, path: Path) -> None:
    name, found = reader.name(path), reader.found
    reader.read(path)
    file = YamlFile(path)
    data = file.data if isinstance(file.data, dict) else {}
    if not isinstance(entries := data.get("dependencies"), list):
        raise UsageError(
            f"{name} has no list of `dependencies`",
            "write it as `conda env export` does, or name another file with --from",
        )
    for_conda = []
    for index, entry in enumerate(entries):
        if isinstance(entry, dict) and "pip" in entry:
            _add_pip_section(reader, file, index, entry)
        elif entry:
            for_conda.append(entry)
    specs = [entry for entry in for_conda if isinstance(entry, str)]
    if not any(re.match(r"(.*::)?python(?![\w.-])", spec) for spec in specs):
        for_conda.append("python")
    if variables := data.get("variables"):
        names = some(list(variables)) if isinstance(variables, dict) else "them"
        found.notes.append(
            f"a job does not get the `variables` of {name}: set {names} under `env` in hosts.yaml"
        )
    # `python` in hosts.yaml says where the environment is.
    kept = {key: value for key, value in data.items() if value and key not in ("name", "prefix")}
    text = yaml.safe_dump(kept | {"dependencies": for_conda}, sort_keys=False)
    reader.hand_to("conda", {"environment.yml": text}, ".", [])
    found.listed += specs


def _add_pip_section(reader: Reader, file: YamlFile, index: int, entry: dict[str, object]) -> None:
    lines = entry["pip"] or []
    if (
        len(entry) > 1
        or not isinstance(lines, list)
        or any(isinstance(x, list | dict) for x in lines)
    ):
        raise UsageError(
            f"{file.where(('dependencies', index))}: `pip` is not a list of requirements",
            "put each on a line of its own below it, after a dash",
        )
    for number, line in enumerate(lines):
        where = file.where(("dependencies", index, "pip", number))
        reader.add_lines(line or "", file.path, reader.found.lines, (), int(where.split(":")[-1]))
