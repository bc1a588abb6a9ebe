"""The host's half of `doctor`: one question at a time, so a failure costs only its own answer."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from ..common.errors import HostError
from ..common.files import nearest_existing
from ..common.host_facts import (
    Compiler,
    Disk,
    Driver,
    Failure,
    Interpreter,
    Library,
    MemoryFacts,
    Question,
    SharedMemory,
)
from ..common.messages import Gpu
from ..doctor import capacity, driver
from ..doctor.interpreter import describe
from ..doctor.subprocesses import probe, run
from ..store.context import Context
from ..system.environment import find_interpreter, find_program, job_environment
from ..system.nvidia import read_gpus
from ..system.paths import home, host_path


def examine(context: Context, question: Question) -> object:
    context.secrets = question["job"]["secrets"]
    return getattr(_Examination(context, question), question["subject"])()


class _Examination:
    """Each public method is a subject."""

    def __init__(self, context: Context, question: Question) -> None:
        self._context, self._place = context, context.place
        self._job, self._argument = question["job"], question["argument"]
        self._timeout = question["timeout"]
        self._python: Path | None = None
        with suppress(HostError):  # `interpreter` reports it
            self._python = find_interpreter(self._job["python"], self._place)
        self._env = job_environment(self._job, self._python, self._place)

    def agent(self) -> str:
        return f"Python {sys.version.split()[0]} at {sys.executable}"

    def program(self) -> tuple[str, Failure | None] | None:
        name, flag = self._argument.split()
        path = find_program(name, self._place)
        return run([path, flag], self._env, self._timeout) if path else None

    def interpreter(self) -> Interpreter | None:
        return describe(self._python, self._env, self._timeout) if self._python else None

    def workspace(self) -> str:
        root = host_path(self._place["workspace"], self._place)
        existing = nearest_existing(root)
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise HostError(
                f"cannot write into {existing} on the host",
                "make it a folder that this user can write, or set another `workspace`",
            )
        return str(self._context.workspace.root)  # which refuses that of another project

    def disks(self) -> list[Disk]:
        workspace = host_path(self._place["workspace"], self._place)
        temporary = Path(self._env.get("TMPDIR") or "/tmp")
        return capacity.read_disks([workspace, home(self._place), temporary])

    def shared_memory(self) -> SharedMemory:
        return capacity.read_shared_memory()

    def memory(self) -> MemoryFacts:
        return capacity.read_memory_facts()

    def driver(self) -> Driver:
        return driver.read_driver()

    def devices(self) -> object:
        return probe(Path(sys.executable), {}, self._timeout, "devices")

    def library(self) -> Library | None:
        return driver.find_library(self._env, self._timeout)

    def gpus(self) -> list[Gpu] | None:
        return read_gpus(self._place) if find_program("nvidia-smi", self._place) else None

    def probe(self) -> object:
        python = self._python or Path(sys.executable)
        return probe(python, self._env, self._timeout, *self._argument.split())

    def compiler(self) -> Compiler:
        """The one that Triton would pick. With an argument, on the Python.h in that folder."""
        path = self._env["PATH"]
        names = [self._env["CC"]] if self._env.get("CC") else ["gcc", "clang"]
        found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
        failure = None
        if found:
            include = ["-I", self._argument] if self._argument else []
            source = b"#include <Python.h>\n" if include else b"#include <stdlib.h>\n"
            argv = [found, *include, "-fsyntax-only", "-x", "c", "-"]
            failure = run(argv, {**self._env, "LC_ALL": "C"}, self._timeout, source).failure
        has_cxx = bool(shutil.which(self._env.get("CXX") or "g++", path=path))
        return {"name": names[0], "path": found, "failure": failure, "has_cxx": has_cxx}
