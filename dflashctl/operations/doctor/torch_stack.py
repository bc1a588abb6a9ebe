"""torch, its CUDA build, and the extensions that are compiled against it."""

import re
from contextlib import suppress

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.host_facts import EXTENSIONS, Failure
from dflashctl.operations.doctor.context import Verdict, Visit
from dflashctl.project.requirements import read_requirements

_REBUILD = ("--no-build-isolation", "--no-cache-dir", "--force-reinstall", "--no-deps")


def torch(visit: Visit) -> Verdict:
    assert visit.python
    if "torch" not in visit.python["modules"]:
        message = f"torch is not installed in {visit.python['path']}"
        with suppress(UsageError):  # `setup` reports a file that it cannot read
            wanted = read_requirements(visit.host.config.root)
            if wanted.names("torch"):
                return Verdict("error", f"{message}; {wanted.sources[0]} names it", visit.setup)
        fix = f"if the job needs it, add it to requirements.txt, then: {visit.setup}"
        return Verdict("warning", message, fix)
    visit.torch, failure = visit.ask("probe", "torch")
    if not visit.torch:
        fix = _unless_slow(failure, visit.pip("--force-reinstall", "torch"))
        return Verdict("error", f"import torch: {failure['said']}", fix)
    return Verdict("ok", f"torch {visit.torch['version']}")


def cuda_build(visit: Visit) -> Verdict:
    build = visit.torch
    if not visit.has_gpu or not build:
        return Verdict("skipped", "there is no torch" if visit.has_gpu else "there is no GPU")
    name = f"torch {build['version']}"
    reinstall = visit.pip("--force-reinstall", "torch")
    if not build["cuda"]:
        fix = f"from an index that has CUDA builds: {reinstall}"
        return Verdict("error", f"{name} is built without CUDA", fix)
    name += f" is built for CUDA {build['cuda']}"
    if not visit.cuda:
        return Verdict("skipped", f"{name}, and `cuda` failed")
    newest = visit.cuda["version"] // 1000
    if int(build["cuda"].split(".")[0]) > newest and not build["available"]:
        fix = f"upgrade the driver; or, from an index of CUDA {newest} builds: {reinstall}"
        return Verdict("error", f"{name}, and the driver runs only CUDA {newest}", fix)
    if not build["available"]:
        return Verdict("error", f"{name}, and finds no card. {build['warning']}".strip(), reinstall)
    cards = sorted(set(build["capabilities"]))
    if unserved := [f"sm_{card}" for card in cards if not _serves(build["architectures"], card)]:
        fix = f"from an index of builds for these cards: {reinstall}"
        return Verdict("error", f"{name}, with no kernels for {', '.join(unserved)}", fix)
    return Verdict("ok", name)


def extensions(visit: Visit) -> Verdict:
    assert visit.python
    installed = [name for name in EXTENSIONS if name in visit.python["modules"]]
    if not installed:
        return Verdict("skipped", f"none is installed, of {', '.join(EXTENSIONS.values())}")
    working, broken, fixes = [], [], []
    for name in installed:
        version, failure = visit.ask("probe", f"extension {name}")
        if failure:
            broken.append(f"import {name}: {failure['said']}")
            fixes.append(_unless_slow(failure, visit.pip(*_REBUILD, EXTENSIONS[name])))
        else:
            working.append(f"{EXTENSIONS[name]} {version}".strip())
    if broken:
        return Verdict("warning", "; ".join(broken), "\n".join(dict.fromkeys(fixes)))
    return Verdict("ok", ", ".join(working))


def _serves(architectures: list[str], card: int) -> bool:
    """Machine code runs on later cards of its generation, and PTX on all later cards."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    return not built or any(
        int(number) <= card and (kind == "compute" or int(number) // 10 == card // 10)
        for kind, number in built
    )


def _unless_slow(failure: Failure, fix: str) -> str:
    if failure["kind"] == "hung":
        return "look for a stuck disk or driver; on a slow disk, allow more: --patience 10m"
    return fix
