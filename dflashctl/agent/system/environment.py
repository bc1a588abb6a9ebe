"""The environment of the job, and of the programs that the agent runs."""

from __future__ import annotations

import os
import pwd
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ..common.errors import HostError
from ..common.messages import JobEnv, Member, Place
from .locales import with_usable_locale
from .paths import home, host_path

# Every process of a run carries the run's id in this variable.
RUN_VARIABLE = "DFLASHCTL_RUN"
TAG_VARIABLE = "DFLASHCTL_TAG"

# `pct exec` and a bare ssh command leave these off the PATH.
_LOCAL_BINS = ["/usr/local/sbin", "/usr/local/bin"]
# `pct exec` leaks these from the Proxmox host, where they name things that the container lacks.
_LEAKED = ("SSH_", "SUDO_", "XDG_", "DBUS_", "TMPDIR", "LXC_")
# These describe the terminal, shell, login or unit of one command, which the job outlives.
_OF_THE_CALLER = {
    *(RUN_VARIABLE, TAG_VARIABLE, "TMUX", "TMUX_PANE", "TERM", "COLUMNS", "LINES"),
    *("_", "container", "MAIL", "OLDPWD", "SHLVL", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
    *("INVOCATION_ID", "JOURNAL_STREAM", "MANAGERPID", "NOTIFY_SOCKET", "SYSTEMD_EXEC_PID"),
}
# Python 3.9 has no reader of TOML.
_IS_A_PACKAGE = re.compile(rb"\[ *(build-system|tool\.setuptools)|\bpackage *= *true")
_IS_COMPILED = re.compile(rb"ext[_-]modules|maturin|mesonpy|scikit.build")
_IMPORTS_SRC = re.compile(rb"(?m)^[ \t]*(from|import) src\b")
_RELATIVE_IMPORT = re.compile(rb"(?m)^from \.")


def base_environment(place: Place) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _OF_THE_CALLER}
    path = env.get("PATH", os.defpath).split(":")
    missing = [folder for folder in _LOCAL_BINS if folder not in path]
    env["PATH"] = ":".join(missing + path if place["in_container"] else path + missing)
    env["HOME"] = str(home(place))
    if place["in_container"]:
        env = {name: value for name, value in env.items() if not name.startswith(_LEAKED)}
    with suppress(KeyError):
        user = pwd.getpwuid(os.getuid())
        login = {"USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell}
        env = env | login if place["in_container"] else login | env
    return env


def find_program(name: str, place: Place, first: Path | None = None) -> str | None:
    path = base_environment(place)["PATH"]
    return shutil.which(name, path=f"{first}:{path}" if first else path)


def job_environment(
    job: JobEnv,
    python: Path | None,
    place: Place,
    tag: str | None = None,
    gpus: list[int] | None = None,
) -> dict[str, str]:
    inherited = with_usable_locale(base_environment(place), job["env"])
    env = {**inherited, "PYTHONUNBUFFERED": "1", **job["env"]}
    if python:
        env["PATH"] = f"{python.parent}:{env['PATH']}"
    if tag:
        env[TAG_VARIABLE] = tag
    if gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        # By default CUDA numbers the fastest GPU first, unlike nvidia-smi and `gpus`.
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return env


def with_src_layout(env: dict[str, str], folder: Path) -> dict[str, str]:
    """Put the src/ of a checked-out release first on PYTHONPATH, if that is its import root."""
    with suppress(OSError):
        if _has_src_layout(folder):
            src = "src" if ":" in str(folder) else str(folder / "src")
            return {**env, "PYTHONPATH": ":".join(filter(None, [src, env.get("PYTHONPATH")]))}
    return env


def _has_src_layout(folder: Path) -> bool:
    """Tell a src layout from a plain folder, whose src/datasets must not hide a library."""
    src = folder / "src"

    def holds(pattern: re.Pattern[bytes], *globs: str) -> bool:
        files = (file for one in globs for file in folder.glob(one) if os.path.isfile(file))
        return any(pattern.search(file.read_bytes()) for file in files)

    if not src.is_dir() or (src / "__init__.py").exists():
        return False
    if holds(_IMPORTS_SRC, "*.py", "scripts/*.py", "src/**/*.py"):
        return False
    # Only the copy that is installed on the host has a project's compiled modules.
    if holds(_RELATIVE_IMPORT, "src/*.py") or holds(_IS_COMPILED, "setup.py", "pyproject.toml"):
        return False
    if (folder / "setup.py").is_file() or holds(_IS_A_PACKAGE, "pyproject.toml"):
        return True
    modules = [path for path in src.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))]
    return len(modules) == 1 and modules[0].is_dir()


def with_rendezvous(env: dict[str, str], member: Member) -> dict[str, str]:
    """Add a group's rendezvous variables. torchrun reads its options from those named PET_*."""
    values = {
        "NNODES": str(member["nodes"]),
        "NODE_RANK": str(member["node_rank"]),
        "MASTER_ADDR": member["address"],
        "MASTER_PORT": str(member["port"]),
    }
    # Gloo would use the hostname, which in a container usually resolves to the loopback.
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    interfaces = dict.fromkeys(names, member["interface"]) if member["interface"] else {}
    return {**interfaces, **env, **values, **{f"PET_{name}": v for name, v in values.items()}}


def find_interpreter(name: str, place: Place) -> Path:
    """Return the job's Python. Symlinks are not resolved, since a venv is known by its link."""
    found = shutil.which(host_path(name, place)) if "/" in name else find_program(name, place)
    if not found:
        raise HostError(
            f"the job's interpreter {name} is not on the host",
            "point `python` in hosts.yaml at one that exists, or create it with `dflashctl setup`",
        )
    return Path(found)
