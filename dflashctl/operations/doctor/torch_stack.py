"""Checks of torch, its CUDA build, and the extensions that are compiled against it."""

import re
from contextlib import suppress

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import ProbeFailed, UsageError
from dflashctl.agent.common.host_facts import EXTENSIONS
from dflashctl.agent.common.text import duration
from dflashctl.operations.doctor.context import CheckResult, Checkup
from dflashctl.project.declared import read_requirements

_REBUILD = ("--no-build-isolation", "--no-cache-dir", "--force-reinstall", "--no-deps")
_TORCHRUN = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch))\b")
# Before torch 2.12, torchrun ignores TORCH_ELASTIC_SHUTDOWN_TIMEOUT and waits this many seconds.
_OLD_TORCHRUN_TIMEOUT = 30


def torch(checkup: Checkup) -> CheckResult:
    assert checkup.python
    if "torch" not in checkup.python["modules"]:
        message = f"torch is not installed in {checkup.python['path']}"
        source = "requirements.txt"
        with suppress(UsageError):  # `setup` reports a file that it cannot read
            wanted = read_requirements(checkup.host.config.root)
            source = next(iter(wanted.sources), source)
            if wanted.names("torch", "pytorch", "pytorch-gpu", "pytorch-cpu"):
                return CheckResult("error", f"{message}; {source} names it", checkup.setup)
        add = "run `uv add torch`" if source == "uv.lock" else f"add it to {source}"
        fix = f"if the job needs it, {add}, then: {checkup.setup}"
        return CheckResult("warning", message, fix)
    try:
        checkup.torch = checkup.ask(requests.TORCH)
    except ProbeFailed as failure:
        fix = _unless_slow(
            checkup, failure, checkup.pip("--force-reinstall", _pinned(checkup, "torch"))
        )
        return CheckResult("error", f"import torch: {failure.message}", fix)
    return CheckResult("ok", f"torch {checkup.torch['version']}")


def cuda_build(checkup: Checkup) -> CheckResult:
    build = checkup.torch
    if not checkup.has_gpu or not build:
        return CheckResult("skipped", "there is no torch" if checkup.has_gpu else "there is no GPU")
    name = f"torch {build['version']}"
    reinstall = checkup.pip("--force-reinstall", "torch")
    if not build["cuda"]:
        fix = f"from an index that has CUDA builds: {reinstall}"
        return CheckResult("error", f"{name} is built without CUDA", fix)
    name += f" is built for CUDA {build['cuda']}"
    if not checkup.cuda:
        return CheckResult("skipped", f"{name}, and `cuda` failed")
    newest = checkup.cuda["version"] // 1000
    if int(build["cuda"].split(".")[0]) > newest and not build["available"]:
        fix = f"upgrade the driver; or, from an index of CUDA {newest} builds: {reinstall}"
        return CheckResult("error", f"{name}, and the driver runs only CUDA {newest}", fix)
    if not build["available"]:
        return CheckResult(
            "error", f"{name}, and finds no GPU. {build['warning']}".strip(), reinstall
        )
    gpus = sorted(set(build["capabilities"]))
    if unserved := [f"sm_{gpu}" for gpu in gpus if not _serves(build["architectures"], gpu)]:
        fix = f"from an index of builds for these GPUs: {reinstall}"
        return CheckResult("error", f"{name}, with no kernels for {', '.join(unserved)}", fix)
    return CheckResult("ok", name)


def torchrun(checkup: Checkup) -> CheckResult:
    settings = checkup.host.config.settings
    if not _TORCHRUN.search(settings.command or ""):
        return CheckResult("skipped", "`command` does not use torchrun")
    if not checkup.torch:
        return CheckResult("skipped", "there is no torch")
    version, wanted = checkup.torch["version"], duration(settings.stop_timeout)
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release >= (2, 12) or settings.stop_timeout <= _OLD_TORCHRUN_TIMEOUT:
        return CheckResult("ok", f"its workers have {wanted} to save at a stop")
    return CheckResult(
        "warning",
        f"the torchrun of torch {version} kills its workers {_OLD_TORCHRUN_TIMEOUT}s after "
        f"SIGTERM, though `stop_timeout` is {wanted}",
        f"if a save takes longer, upgrade: {checkup.pip('torch>=2.12')}\n"
        f"otherwise set `stop_timeout: {_OLD_TORCHRUN_TIMEOUT}` in hosts.yaml",
    )


def extensions(checkup: Checkup) -> CheckResult:
    assert checkup.python
    installed = [name for name in EXTENSIONS if name in checkup.python["modules"]]
    if not installed:
        return CheckResult("skipped", f"none is installed, of {', '.join(EXTENSIONS.values())}")
    working, broken, fixes = [], [], []
    for name in installed:
        try:
            version = checkup.ask(requests.EXTENSION_VERSION, name)
        except ProbeFailed as failure:
            broken.append(f"import {name}: {failure.message}")
            rebuild = checkup.pip(*_REBUILD, _pinned(checkup, EXTENSIONS[name]))
            fixes.append(_unless_slow(checkup, failure, rebuild))
        else:
            working.append(f"{EXTENSIONS[name]} {version}".strip())
    if broken:
        return CheckResult("warning", "; ".join(broken), "\n".join(dict.fromkeys(fixes)))
    return CheckResult("ok", ", ".join(working))


def _serves(architectures: list[str], gpu: int) -> bool:
    """Whether a build runs on a GPU. Machine code needs the same generation, and PTX does not."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    return not built or any(
        int(number) <= gpu and (kind == "compute" or int(number) // 10 == gpu // 10)
        for kind, number in built
    )


def _pinned(checkup: Checkup, package: str) -> str:
    """Name the installed version, so that a repair is no upgrade, and no other CUDA build."""
    assert checkup.python
    folder = re.compile(rf"{package.replace('-', '_')}-([^-]+)\.dist-info")
    found = next(filter(None, map(folder.fullmatch, checkup.python["distributions"])), None)
    return f"{package}=={found[1]}" if found else package


def _unless_slow(checkup: Checkup, failure: ProbeFailed, fix: str) -> str:
    if failure.hung:
        again = checkup.dflashctl("doctor", "--patience", "10m")
        return f"look for a stuck disk or driver; on a slow disk, allow more: {again}"
    return fix
