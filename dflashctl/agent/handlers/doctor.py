"""The host's half of `doctor`. Each fact is its own request, so one failure hides no other."""

from __future__ import annotations

import os
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common import host_facts as facts
from ..common import requests
from ..common.errors import HostError, ProbeFailed
from ..common.messages import Gpu
from ..doctor.capacity import read_disks, read_memory_facts, read_shared_memory
from ..doctor.driver import find_library, read_driver
from ..doctor.interpreter import describe
from ..doctor.subprocesses import probe, run
from ..store.context import Context, handles
from ..system.environment import find_interpreter, find_program, job_environment
from ..system.id_map import unmapped_owner
from ..system.nvidia import read_gpus
from ..system.paths import home, host_path, is_read_only, require_readable, require_writable

_LOOKUP_TIMEOUT = 5.0


@handles(requests.AGENT_PYTHON)
def agent_python(context: Context, _: facts.Probe) -> str:
    return f"Python {sys.version.split()[0]} at {sys.executable}"


@handles(requests.PROGRAM_VERSION)
def program_version(context: Context, ask: facts.Probe) -> str | None:
    path = find_program(ask["target"], context.place)
    flag = "-V" if ask["target"] == "tmux" else "--version"
    return run([path, flag], _env(context, ask), ask["timeout"]) if path else None


@handles(requests.INTERPRETER)
def interpreter(context: Context, ask: facts.Probe) -> facts.Interpreter | None:
    python = _python(context, ask)
    return describe(python, _env(context, ask), ask["timeout"]) if python else None


@handles(requests.WORKSPACE)
def workspace(context: Context, _: facts.Probe) -> str:
    require_writable(host_path(context.place["workspace"], context.place), "workspace")
    return str(context.workspace.root)  # opening it refuses another project's workspace


@handles(requests.WORKSPACE_PRIVACY)
def workspace_privacy(context: Context, _: facts.Probe) -> None:
    if error := context.workspace.unmapped_root():
        raise error


@handles(requests.COPY_TO)
def copy_to(context: Context, ask: facts.Probe) -> None:
    require_writable(host_path(ask["target"], context.place), "copy_to")


@handles(requests.LINK_TARGET)
def link_target(context: Context, ask: facts.Probe) -> None:
    target = host_path(ask["target"], context.place)
    if not target.exists():
        message = f"one of `links` points to {target}, which is not on the host"
        raise HostError(message, "create it there, or correct `links` in hosts.yaml")
    require_readable(target)


@handles(requests.LINK_OWNER)
def link_owner(context: Context, ask: facts.Probe) -> None:
    """Raise an error if only the container's id map keeps the job from writing through a link."""
    target = host_path(ask["target"], context.place)
    if os.access(target, os.W_OK) or is_read_only(target):
        return
    if error := unmapped_owner(target, f"the job cannot write into {target}"):
        raise error


@handles(requests.HOSTNAME)
def hostname(context: Context, ask: facts.Probe) -> facts.Hostname:
    name = socket.gethostname()
    argv = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        "import socket, sys; socket.getaddrinfo(sys.argv[1], 0)",
    ]
    try:
        run([*argv, name], _env(context, ask), min(ask["timeout"], _LOOKUP_TIMEOUT))
    except ProbeFailed:
        return {"name": name, "resolves": False}
    return {"name": name, "resolves": True}


@handles(requests.DISKS)
def disks(context: Context, ask: facts.Probe) -> list[facts.Disk]:
    temporary = Path(_env(context, ask).get("TMPDIR") or "/tmp")
    place = context.place
    return read_disks([host_path(place["workspace"], place), home(place), temporary])


@handles(requests.LIBRARY)
def library(context: Context, ask: facts.Probe) -> facts.Library | None:
    return find_library(_env(context, ask), ask["timeout"])


@handles(requests.NVIDIA_SMI)
def nvidia_smi(context: Context, _: facts.Probe) -> list[Gpu] | None:
    return read_gpus(context.place) if find_program("nvidia-smi", context.place) else None


@handles(requests.COMPILER)
def compiler(context: Context, ask: facts.Probe) -> facts.Compiler:
    """Try the compiler that Triton would pick, on the Python.h in `target` if that is set."""
    env = _env(context, ask)
    names = [env["CC"]] if env.get("CC") else ["gcc", "clang"]
    found = next(filter(None, (shutil.which(name, path=env["PATH"]) for name in names)), None)
    failure = None
    if found:
        include = ["-I", ask["target"]] if ask["target"] else []
        source = b"#include <Python.h>\n" if include else b"#include <stdlib.h>\n"
        argv = [found, *include, "-fsyntax-only", "-x", "c", "-"]
        try:
            run(argv, {**env, "LC_ALL": "C"}, ask["timeout"], source)
        except ProbeFailed as error:
            failure = error.message
    has_cxx = bool(shutil.which(env.get("CXX") or "g++", path=env["PATH"]))
    return {"name": names[0], "path": found, "failure": failure, "has_cxx": has_cxx}


handles(requests.SHARED_MEMORY)(lambda context, ask: read_shared_memory())
handles(requests.MEMORY)(lambda context, ask: read_memory_facts())
handles(requests.DRIVER)(lambda context, ask: read_driver())
handles(requests.DEVICES)(lambda _, ask: probe(Path(sys.executable), {}, ask["timeout"], "devices"))
handles(requests.CUDA)(lambda context, ask: _probe(context, ask, "cuda"))
handles(requests.TORCH)(lambda context, ask: _probe(context, ask, "torch"))
handles(requests.EXTENSION_VERSION)(lambda c, ask: _probe(c, ask, "extension", ask["target"]))


def _python(context: Context, ask: facts.Probe) -> Path | None:
    with suppress(HostError):  # INTERPRETER reports that it is missing
        return find_interpreter(ask["job"]["python"], context.place)
    return None


def _env(context: Context, ask: facts.Probe) -> dict[str, str]:
    return job_environment(ask["job"], _python(context, ask), context.place)


def _probe(context: Context, ask: facts.Probe, *arguments: str) -> Any:
    python = _python(context, ask) or Path(sys.executable)
    return probe(python, _env(context, ask), ask["timeout"], *arguments)
