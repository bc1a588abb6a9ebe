"""`setup`: plan what a host lacks, then install just that."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, DflashctlError, HostError, UsageError
from dflashctl.agent.common.host_facts import EnvironmentRequest, EnvironmentState
from dflashctl.agent.common.messages import JobEnv
from dflashctl.agent.common.text import redact, some
from dflashctl.config.load import HostConfig
from dflashctl.host.connection import Host
from dflashctl.host.machine import AgentFailed
from dflashctl.host.shell import packages as system
from dflashctl.operations.job_env import job_env
from dflashctl.project.declared import read_requirements
from dflashctl.project.requirements import Requirements

# A package, and the programs that show that it is not needed.
_PACKAGES = {
    "bash": {"bash"},
    "tmux": {"tmux"},
    "build-essential": {"gcc", "g++", "libc-headers"},
}
_PYTHON_PACKAGES = ["python3", "python3-venv", "python3-dev", "ca-certificates"]
_PIP_INDEX = re.compile("PIP_(EXTRA_)?INDEX_URL")
_CREDENTIALS = re.compile(r"(?<=://)(?!git@)[^/@\s]+@")

Step = Literal["packages", "environment", "requirements", "boot-unit", "remove-boot-unit"]


class SetupPlan(TypedDict):
    """What `setup` will do. It holds no secret, and with no `steps` the host is ready."""

    system: str
    steps: list[Step]
    packages: list[str]
    sudo: bool
    python: str
    installer: Literal["pip", "uv", "conda"]
    program: str | None  # the path of uv or conda, or None if pip must first fetch uv
    declared: list[str]  # what the project asks of uv or conda
    requirements: list[str]  # what it asks of pip
    sources: list[str]
    notes: list[str]
    boot_unit: str | None  # the path of the unit of `on_reboot`, if the host has a Python to ask
    # `apply` reads the requirements again from these, and checks that their hash is unchanged.
    files: list[str]
    extras: list[str]
    groups: list[str]
    digest: str


class SetupResult(TypedDict):
    done: list[Step]
    python: str


def plan(
    host: Host,
    files: Sequence[Path],
    extras: Sequence[str],
    environment: bool,
    groups: Sequence[str] = (),
) -> SetupPlan:
    """Plan without changing anything. Without `environment`, plan only system packages."""
    config = host.config
    wanted = (
        read_requirements(config.root, files, extras, groups) if environment else Requirements()
    )
    job = job_env(config)
    found = system.survey(host.machine)
    if found.is_proxmox:
        raise HostError(
            f"{config.place} is a Proxmox node, and setup never changes one",
            "give this host a `container` in hosts.yaml",
        )
    program = _program(job, found, wanted)
    state = _state(host, job if environment else _existing(config, job), wanted, found)
    if wanted.installer == "conda" and (
        obstacle := _conda_obstacle(config, wanted, program, state)
    ):
        others = read_requirements(config.root, (), extras, groups, conda=False)
        if files or not others.lines:
            raise obstacle
        others.notes.append(f"{wanted.sources[0]} is not used: {obstacle.message}")
        wanted, program = others, None
        state = _state(host, job, wanted, found)
    packages = [name for name, programs in _PACKAGES.items() if not programs <= found.programs]
    needs_git = wanted.needs_git or any("git+" in line for line in wanted.lines)
    if needs_git and "git" not in found.programs:
        packages.append("git")
    unit = host.request(requests.BOOT_UNIT, None) if state else None
    if state is None:
        packages = [*_PYTHON_PACKAGES, *packages]
        state = _state_of_a_bare_host(job["python"])
    packages += state["packages"]

    steps: list[Step] = ["packages"] if packages else []
    notes = list(wanted.notes)
    if environment and not state["exists"]:
        steps.append("environment")
    if (wanted.lines or wanted.tool) and not state["installed"]:
        _require_isolated(config, state, wanted)
        steps.append("requirements")
        if tags := state["live_tags"]:
            risk = f"{wanted.installer} may break it"
            notes.append(f"a live run uses this environment, and {risk}: {some(tags)}")
        if wanted.installer == "uv" and any(map(_PIP_INDEX.fullmatch, job["env"])):
            notes.append(
                "uv downloads from the indexes in uv.lock, and not from pip's in `env`: "
                "--from pyproject.toml uses pip, without the pins"
            )
        if wanted.tool and state["foreign"]:
            notes.append(
                f"setup did not build this environment: {wanted.installer} may change the versions "
                "in it, and keeps the packages that the project does not name"
            )
    if config.settings.on_reboot == "resume" and (not unit or unit["problem"]):
        steps.append("boot-unit")
        if unit and unit["fix"]:
            notes.append(f"the unit cannot be installed: {unit['problem']}; {unit['fix']}")
    elif config.settings.on_reboot != "resume" and unit and unit["installed"]:
        steps.append("remove-boot-unit")
    if environment and not wanted.sources:
        notes.append(
            "the project has no requirements.txt, uv.lock, environment.yml or pyproject.toml, "
            "so there are no requirements to install"
        )
    elif environment and not wanted.lines and not wanted.tool:
        notes.append(f"{wanted.sources[0]} names no package, so pip has no work")
    return {
        "system": found.name,
        "steps": steps,
        "packages": packages,
        "sudo": bool(packages) and _needs_sudo(host, found, packages),
        "python": state["python"] if environment else job["python"],
        "installer": wanted.installer,
        "program": program,
        "declared": [_masked(config, line) for line in wanted.listed],
        "requirements": [_masked(config, line) for line in wanted.lines],
        "sources": wanted.sources,
        "notes": notes,
        "boot_unit": unit["path"] if unit else None,
        "files": [str(file.absolute()) for file in files],
        "extras": list(extras),
        "groups": list(groups),
        "digest": _digest(wanted),
    }


def apply(host: Host, plan: SetupPlan, on_line: Callable[[str], None]) -> SetupResult:
    """Carry out a plan. `on_line` gets what the installers print, with secrets masked."""
    config, steps = host.config, plan["steps"]
    job, wanted = job_env(config), Requirements()
    if "requirements" in steps:
        files, conda = list(map(Path, plan["files"])), plan["installer"] == "conda"
        wanted = read_requirements(config.root, files, plan["extras"], plan["groups"], conda)
        if _digest(wanted) != plan["digest"]:
            raise CheckFailed(
                f"{some(plan['sources'])} changed after the plan was made", "run setup again"
            )

    def tell(line: str) -> None:
        on_line(_masked(config, line))

    try:
        if "packages" in steps:
            _install_packages(host, plan, job, tell)
        if "environment" in steps or "requirements" in steps:
            request = _request(job, wanted, plan["program"])
            host.request(requests.INSTALL, request, requests.INSTALL_OUTPUT.to(tell))
        if "boot-unit" in steps or "remove-boot-unit" in steps:
            host.request(requests.SET_BOOT_UNIT, "boot-unit" in steps)
    except HostError as error:
        raise HostError(_masked(config, error.message), error.hint) from None
    return {"done": steps, "python": plan["python"]}


def _existing(config: HostConfig, job: JobEnv) -> JobEnv:
    """Return the job with the host's own Python, for when no environment is to be created."""
    return job if config.is_local and not config.settings.python else {**job, "python": "python3"}


def _request(job: JobEnv, wanted: Requirements, program: str | None) -> EnvironmentRequest:
    return {
        "job": job,
        "tool": wanted.tool,
        "program": program,
        "requirements": wanted.lines,
        "constraints": wanted.constraints,
    }


def _program(job: JobEnv, found: system.System, wanted: Requirements) -> str | None:
    """Return the path of the uv or conda that the project needs, if the host has one."""
    named = job["env"].get("CONDA_EXE") if wanted.installer == "conda" else None
    return named or found.tools.get(wanted.installer) or None


def _conda_obstacle(
    config: HostConfig, wanted: Requirements, program: str | None, state: EnvironmentState | None
) -> DflashctlError | None:
    if state and state["exists"] and state["isolated"] and not state["is_conda"]:
        return UsageError(
            f"{state['python']} is not in a conda environment",
            f"{wanted.sources[0]} needs one: point `python` in hosts.yaml at a new folder, such as "
            "~/conda-env/bin/python, and setup makes it",
        )
    if not program:
        return HostError(
            f"{config.place} has no micromamba, mamba or conda",
            f"{wanted.sources[0]} needs one: put micromamba, which is a single file, in "
            "/usr/local/bin there\n"
            "or give the path of yours as CONDA_EXE under `env` in hosts.yaml",
        )
    return None


def _state(
    host: Host, job: JobEnv, wanted: Requirements, found: system.System
) -> EnvironmentState | None:
    """Return the state of the job's environment, or None if the host has no Python yet."""
    has_python3 = "python3" in found.programs
    if not has_python3 and job["python"] == "python3":
        return None
    try:
        return host.request(
            requests.ENVIRONMENT, _request(job, wanted, _program(job, found, wanted))
        )
    except AgentFailed:
        # Without a complete python3, the agent is expected to fail.
        if has_python3:
            raise
        host.disconnect()
        return None


def _state_of_a_bare_host(python: str) -> EnvironmentState:
    is_the_systems = "/" not in python or python.startswith(("/usr/bin/", "/bin/"))
    return {
        "python": python,
        "exists": is_the_systems,  # it will exist once apt has run
        "isolated": not is_the_systems,
        "is_conda": False,
        "foreign": False,
        "installed": False,
        "packages": [],
        "live_tags": [],
    }


def _require_isolated(config: HostConfig, state: EnvironmentState, wanted: Requirements) -> None:
    if not state["isolated"]:
        why = "it is no virtual or conda environment" if config.settings.python else None
        raise UsageError(
            f"setup does not install {wanted.sources[0]} into {state['python']}: "
            f"{why or '`python` is not set, and the default is the system Python'}",
            f"set `python: {default_python(config)}` in hosts.yaml, and setup makes it\n"
            "or install only the system's packages: --no-environment",
        )


def default_python(config: HostConfig) -> str:
    """Return the Python of a new environment, in a place that the host's user can write."""
    if config.settings.container:
        return "/opt/venv/bin/python"
    return ".venv/bin/python" if config.is_local else f"~/.venvs/{config.project}/bin/python"


def _needs_sudo(host: Host, found: system.System, packages: list[str]) -> bool:
    lacks = f"{host.config.place} lacks {', '.join(packages)}"
    if "apt-get" not in found.programs:
        raise HostError(
            f"{lacks}, and {found.name} has no apt-get",
            "install the equivalent packages with its package manager, and run setup again",
        )
    if not found.is_root and not system.has_sudo(host.machine):
        raise HostError(
            f"{lacks}, and this user is not root and has no sudo without a password",
            f"run this there as root, and then setup again: apt-get install {' '.join(packages)}",
        )
    return not found.is_root


def _install_packages(
    host: Host, plan: SetupPlan, job: JobEnv, tell: Callable[[str], None]
) -> None:
    machine = host.machine
    tell(f"$ apt-get update && apt-get install {' '.join(plan['packages'])}")
    answer = system.install_packages(machine, plan["packages"], job["env"], plan["sudo"], tell)
    if answer.code == 0:
        return
    sudo = ["sudo"] if plan["sudo"] else []
    if "dpkg was interrupted" in answer.text:
        hint = f"finish that install first: {machine.as_typed(*sudo, 'dpkg', '--configure', '-a')}"
    elif re.search(r"enough free space|No space left", answer.text):
        hint = "free some space there, and run setup again"
    elif re.search(r"^Err:|Failed to fetch", answer.text, re.MULTILINE):
        hint = (
            "the host does not reach its mirror: check its network and /etc/apt/sources.list, "
            "or set http_proxy under `env` in hosts.yaml"
        )
    else:
        hint = "correct what it reports, and run setup again"
    errors = [line for line in answer.lines if line.startswith("E: ")] or answer.lines[-1:]
    raise HostError(f"apt-get failed with exit code {answer.code}: {' '.join(errors[:2])}", hint)


def _masked(config: HostConfig, text: str) -> str:
    """Mask secrets and passwords in URLs. apt's output and the requirements bypass the agent."""
    return _CREDENTIALS.sub("***@", redact(text, config.secrets))


def _digest(wanted: Requirements) -> str:
    asked = [wanted.lines, wanted.constraints, *filter(None, [wanted.tool])]
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()
