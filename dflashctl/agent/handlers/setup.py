"""The host's half of `setup`: create the job's environment and install its requirements."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

from ..common import requests
from ..common.errors import HostError, UsageError
from ..common.files import read_record, write_record
from ..common.host_facts import EnvironmentRequest, EnvironmentState, Interpreter
from ..doctor.installers import Installers
from ..doctor.interpreter import describe
from ..store.context import Context, handles
from ..system.environment import (
    RUN_VARIABLE,
    TAG_VARIABLE,
    find_interpreter,
    find_program,
    job_environment,
)
from ..system.locks import locked
from ..system.paths import host_path
from ..system.processes import all_processes

_RECORD_SHAPE = {"digest": str, "distributions": [str]}
_RECORD = "dflashctl-setup.json"
_TIMEOUT = 120


@handles(requests.ENVIRONMENT)
def environment_state(context: Context, request: EnvironmentRequest) -> EnvironmentState:
    environment = _Environment(context, request)
    exists = environment.python.exists()
    facts = environment.describe(environment.python if exists else environment.base())
    tool = request["tool"] and request["tool"]["name"]
    needs_pip = bool(request["requirements"]) and not (exists and "pip" in facts["modules"])
    needs_pip |= not request["program"] if tool else not exists
    lacking = {"venv": needs_pip and not facts["has_ensurepip"], "dev": not facts["has_headers"]}
    if tool == "conda":  # it brings a Python of its own
        lacking = {}
    python = "python" + ".".join(facts["version"].split(".")[:2])
    parts = [part for part, lacks in lacking.items() if lacks and facts["from_distribution"]]
    return {
        "python": str(environment.python),
        "exists": exists,
        "isolated": facts["isolated"] or not exists,
        "is_conda": exists and Path(facts["prefix"], "conda-meta").is_dir(),
        "foreign": exists
        and bool(_packages(facts))
        and not Path(facts["prefix"], _RECORD).exists(),
        "installed": exists and environment.is_installed(facts),
        "packages": [f"{python}-{part}" for part in parts],
        "live_tags": environment.live_tags(),
    }


@handles(requests.INSTALL)
def install_environment(context: Context, request: EnvironmentRequest) -> None:
    """Create and fill the environment. This finishes even if the connection drops."""
    environment = _Environment(context, request)
    prefix = environment.python.parent.parent
    prefix.mkdir(parents=True, exist_ok=True)
    with locked(prefix, lambda: context.notice(f"waiting for another setup of {prefix}")):
        environment.build()


def _packages(facts: Interpreter) -> list[str]:
    """Return what pip and conda have installed, each with its version."""
    of_conda = Path(facts["prefix"], "conda-meta").glob("*.json")
    return facts["distributions"] + sorted(path.name for path in of_conda)


class _Environment:
    def __init__(self, context: Context, request: EnvironmentRequest) -> None:
        self._context, self._request = context, request
        job, place = request["job"], context.place
        name = job["python"]
        self.python = host_path(name, place) if "/" in name else find_interpreter(name, place)
        self._env = job_environment(job, self.python, place)
        self._tool = tool = request["tool"]
        wanted = [request["requirements"], request["constraints"], *filter(None, [tool])]
        self._digest = hashlib.sha256(json.dumps(wanted).encode()).hexdigest()

    def describe(self, python: Path) -> Interpreter:
        return describe(python, self._env, _TIMEOUT)

    def base(self) -> Path:
        """Check that the environment can be created, and return the Python to create it with."""
        prefix, name = self.python.parent.parent, self.python.name
        if self.python.parent.name != "bin" or not re.fullmatch(r"python(3(\.\d+)?)?", name):
            raise UsageError(
                f"{self.python} is not on the host, and no virtual environment has such a path",
                "let `python` in hosts.yaml end in /bin/python, such as /opt/venv/bin/python",
            )
        # conda continues in an environment that it failed to fill.
        begun = self._tool and self._tool["name"] == "conda" and (prefix / "conda-meta").is_dir()
        if prefix.exists() and not begun and (not prefix.is_dir() or any(prefix.iterdir())):
            raise HostError(
                f"{prefix} holds other files, and no working bin/{name}",
                "setup deletes nothing: move it away, or point `python` at a new folder",
            )
        if "." not in name or self._tool:
            return Path(sys.executable)
        if found := find_program(name, self._context.place):
            return Path(found)
        raise HostError(
            f"the host has no {name} to make {prefix} from",
            "install it, or let `python` in hosts.yaml end in /bin/python",
        )

    def is_installed(self, facts: Interpreter) -> bool:
        record = read_record(Path(facts["prefix"], _RECORD), shape=_RECORD_SHAPE)
        return bool(
            record
            and record["digest"] == self._digest
            and set(record["distributions"]) <= set(_packages(facts))
        )

    def live_tags(self) -> list[str]:
        envs = [process.environment() for process in all_processes()]
        using = [env for env in envs if env.get("PATH", "").startswith(f"{self.python.parent}:")]
        return sorted({env.get(TAG_VARIABLE, "") for env in using if RUN_VARIABLE in env})

    def build(self) -> None:
        """Create the environment if there is none, and install what it lacks."""
        request, context, tool = self._request, self._context, self._tool
        if self.python.exists():
            facts = self.describe(self.python)
            if not (tool or request["requirements"]) or self.is_installed(facts):
                return
            if not facts["isolated"]:
                raise UsageError(
                    f"{self.python} is not in a virtual or conda environment",
                    "point `python` in hosts.yaml at one, such as /opt/venv/bin/python",
                )
            prefix, base = Path(facts["prefix"]), self.python
        else:
            prefix, base = self.python.parent.parent, self.base()
        run = Installers(self.python, self._env, partial(context.emit, requests.INSTALL_OUTPUT))
        if tool and tool["name"] == "uv":
            run.uv(request["program"], tool, prefix, base)
        elif tool:
            run.conda(self._conda(), tool, prefix)
        elif not self.python.exists():
            run.venv(prefix, base)
        if not self.python.exists():
            raise UsageError(
                f"the environment in {prefix} has no bin/{self.python.name}",
                "let `python` in hosts.yaml end in /bin/python",
            )
        if request["requirements"]:
            if "pip" not in self.describe(self.python)["modules"]:
                run.add_pip()
            run.pip(request["requirements"], request["constraints"])
        record = {"digest": self._digest, "distributions": _packages(self.describe(self.python))}
        write_record(prefix / _RECORD, record)

    def _conda(self) -> Path:
        conda = host_path(self._request["program"] or "", self._context.place)
        if not shutil.which(conda):
            raise UsageError(
                f"{conda} is no program on the host", "correct CONDA_EXE under `env` in hosts.yaml"
            )
        return conda
