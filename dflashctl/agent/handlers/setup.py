"""The host's half of `setup`: create the job's environment and install its requirements."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path

from ..common import requests
from ..common.errors import HostError, UsageError
from ..common.files import read_record, write_record
from ..common.host_facts import EnvironmentRequest, EnvironmentState, Interpreter
from ..common.text import clean_bytes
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
_PIP = ("-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--no-cache-dir")
_HINTS = {
    "No space left on device": "free some space, and run setup again. pip unpacks in /tmp, "
    "unless `env` in hosts.yaml sets TMPDIR",
    "ResolutionImpossible": "the requirements contradict each other: loosen one that pip names",
    "Retrying (Retry": "the host does not reach the package index: check its network, or set "
    "PIP_INDEX_URL or https_proxy under `env` in hosts.yaml",
    "No matching distribution": "check that name and version, and that the index has it for "
    "this version of Python",
}


@handles(requests.ENVIRONMENT)
def environment_state(context: Context, request: EnvironmentRequest) -> EnvironmentState:
    environment = _Environment(context, request)
    exists = environment.python.exists()
    facts = environment.describe(environment.python if exists else environment.base())
    needs_pip = not exists or bool(request["requirements"] and "pip" not in facts["modules"])
    lacking = {"venv": needs_pip and not facts["has_ensurepip"], "dev": not facts["has_headers"]}
    python = "python" + ".".join(facts["version"].split(".")[:2])
    parts = [part for part, lacks in lacking.items() if lacks and facts["from_distribution"]]
    return {
        "python": str(environment.python),
        "exists": exists,
        "isolated": facts["isolated"] or not exists,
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
        if not environment.python.exists():
            environment.create()
        facts = environment.describe(environment.python)
        if request["requirements"] and not environment.is_installed(facts):
            environment.fill(facts)


class _Environment:
    def __init__(self, context: Context, request: EnvironmentRequest) -> None:
        self._context, self._request = context, request
        job, place = request["job"], context.place
        name = job["python"]
        self.python = host_path(name, place) if "/" in name else find_interpreter(name, place)
        self._env = job_environment(job, self.python, place)
        wanted = json.dumps([request["requirements"], request["constraints"]])
        self._digest = hashlib.sha256(wanted.encode()).hexdigest()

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
        if prefix.exists() and (not prefix.is_dir() or any(prefix.iterdir())):
            raise HostError(
                f"{prefix} holds other files, and no working bin/{name}",
                "setup deletes nothing: move it away, or point `python` at a new folder",
            )
        if "." not in name:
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
            and set(record["distributions"]) <= set(facts["distributions"])
        )

    def live_tags(self) -> list[str]:
        envs = [process.environment() for process in all_processes()]
        using = [env for env in envs if env.get("PATH", "").startswith(f"{self.python.parent}:")]
        return sorted({env.get(TAG_VARIABLE, "") for env in using if RUN_VARIABLE in env})

    def create(self) -> None:
        prefix = str(self.python.parent.parent)
        self._run("venv", [str(self.base()), "-I", "-m", "venv", "--without-pip", prefix])
        self._add_pip()

    def fill(self, facts: Interpreter) -> None:
        if not facts["isolated"]:
            raise UsageError(
                f"{self.python} is not in a virtual or conda environment",
                "point `python` in hosts.yaml at one, such as /opt/venv/bin/python",
            )
        if "pip" not in facts["modules"]:
            self._add_pip()
        # The requirements go in files, since a URL on a command line could show a password.
        with tempfile.TemporaryDirectory(prefix="dflashctl-") as folder:
            argv = [str(self.python), *_PIP, "--progress-bar", "off"]
            request = self._request
            for flag, lines in (("-r", request["requirements"]), ("-c", request["constraints"])):
                if lines:
                    file = Path(folder, "requirements.txt" if flag == "-r" else "constraints.txt")
                    file.write_text("\n".join(lines) + "\n", "utf-8-sig")
                    argv += [flag, str(file)]
            self._run("pip", argv)
        installed = self.describe(self.python)["distributions"]
        record = {"digest": self._digest, "distributions": installed}
        write_record(Path(facts["prefix"], _RECORD), record)

    def _add_pip(self) -> None:
        self._run("ensurepip", [str(self.python), "-I", "-m", "ensurepip", "--default-pip"])

    def _run(self, name: str, argv: list[str]) -> None:
        last: deque[str] = deque(maxlen=60)
        self._context.emit(requests.INSTALL_OUTPUT, f"$ {shlex.join(argv)}")
        # With a PYTHONPATH, pip would count what lies there as installed.
        env = {name: value for name, value in self._env.items() if name != "PYTHONPATH"}
        with subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=os.sep,
            start_new_session=True,
        ) as child:
            for data in child.stdout or ():
                if line := clean_bytes(data).rstrip():
                    last.append(line)
                    self._context.emit(requests.INSTALL_OUTPUT, line)
        if child.returncode != 0:
            errors = [line for line in last if line.lower().startswith("error")] or list(last)[-1:]
            hints = (hint for text, hint in _HINTS.items() if any(text in line for line in last))
            raise HostError(
                f"{name} failed with exit code {child.returncode}: {' '.join(errors[-2:])}",
                next(hints, "correct what it reports, and run setup again"),
            )
