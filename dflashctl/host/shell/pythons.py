"""Find a host's Python environments by their files. None is run, since they may be anyone's."""

import re
import shlex
from typing import TypedDict

from dflashctl.host.machine import Machine
from dflashctl.host.shell.scripts import run_inside

_FIND = """
show() {
    test -x "$1/bin/python3" || return
    python=$1/bin/python; test -x "$python" || python=${python}3
    test "$1" = /usr && python=/usr/bin/python3
    echo "python=$python"
    echo "real=$(readlink -f "$python")"
    for t in "$1"/lib/python3*/*-packages/torch-*.dist-info \\
        "$1"/local/lib/python3*/dist-packages/torch-*.dist-info; do
        test -d "$t" && echo "torch=${t##*/torch-}"
    done
}
for base in "$@" "$(getent passwd "$(id -u)" | cut -d: -f6)" /workspace /opt /srv /home/*; do
    test -d "$base" || continue
    for prefix in "$base"/* "$base"/.venv "$base"/*/.venv "$base"/*/venv "$base"/*/envs/* \\
        "$base"/.conda/envs/* "$base"/.venvs/* "$base"/.virtualenvs/* "$base"/.pyenv/versions/*; do
        show "$prefix"
    done
done
show /venv; show /usr/local; show /usr
"""


class Python(TypedDict):
    path: str
    version: str | None
    torch: str | None


def find_pythons(machine: Machine, also_under: str | None = None) -> list[Python]:
    """Return the host's Python environments, those with torch first."""
    start = f"set -- {shlex.quote(also_under)}" if also_under else ""
    found: dict[str, Python] = {}
    current: Python | None = None
    for line in run_inside(machine, start + _FIND).lines:
        key, _, value = line.partition("=")
        if key == "python":
            current = found.setdefault(value, {"path": value, "version": None, "torch": None})
        elif current and key == "real" and (version := re.search(r"python(3\.\d+)\w?$", value)):
            current["version"] = version[1]
        elif current and key == "torch":
            current["torch"] = value.removesuffix(".dist-info")
    return sorted(found.values(), key=lambda python: python["torch"] is None)
