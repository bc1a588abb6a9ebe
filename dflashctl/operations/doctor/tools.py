"""Checks of the programs that a job needs: bash, tmux, Python, a compiler and headers."""

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import ProbeFailed
from dflashctl.host.shell.packages import survey
from dflashctl.operations.doctor.context import CheckResult, CheckState, Checkup


def bash(checkup: Checkup) -> CheckResult:
    return _program(checkup, "bash")


def tmux(checkup: Checkup) -> CheckResult:
    return _program(checkup, "tmux")


def python(checkup: Checkup) -> CheckResult:
    checkup.python = facts = checkup.ask(requests.INTERPRETER)
    if facts is None:
        return CheckResult(
            "error",
            f"the job's interpreter {checkup.job['python']} is not on the host",
            f"{checkup.setup}\nor point `python` in hosts.yaml at one that exists",
        )
    return CheckResult("ok", f"Python {facts['version']} at {facts['path']}")


def compiler(checkup: Checkup) -> CheckResult:
    found = checkup.ask(requests.COMPILER)
    fix = checkup.install("build-essential")
    if found["path"]:  # its files may be damaged, which a plain install would not repair
        fix = checkup.apt("--reinstall", "build-essential", "libc6-dev")
    if checkup.job["env"].get("CC"):
        fix = "correct or remove CC under `env` in hosts.yaml"
    if not found["path"]:
        message = f"there is no {found['name']}, which Triton and torch.compile need"
        return CheckResult(_for_triton(checkup), message, fix)
    if failure := found["failure"]:
        message = f"{found['path']} does not compile C: {failure}"
        return CheckResult(_for_triton(checkup), message, fix)
    if not found["has_cxx"]:
        message = "there is no C++ compiler, which CPU kernels and extension builds need"
        return CheckResult("warning", message, checkup.install("build-essential"))
    return CheckResult("ok", found["path"])


def headers(checkup: Checkup) -> CheckResult:
    facts = checkup.python
    assert facts
    version = ".".join(facts["version"].split(".")[:2])
    fix = f"reinstall that Python with its headers, or create a new environment: {checkup.setup}"
    if facts["from_distribution"] and facts["has_headers"]:
        fix = checkup.apt("--reinstall", f"libpython{version}-dev")
    elif facts["from_distribution"]:
        fix = checkup.install(f"python{version}-dev")
    if not facts["has_headers"]:
        message = f"there is no Python.h in {facts['include']}, which Triton needs"
        return CheckResult(_for_triton(checkup), message, fix)
    if checkup.states["compiler"] == "ok":
        found = checkup.ask(requests.COMPILER, facts["include"])
        if failure := found["failure"]:
            return CheckResult(_for_triton(checkup), f"Python.h does not compile: {failure}", fix)
    return CheckResult("ok", f"{facts['include']}/Python.h")


def _program(checkup: Checkup, name: str) -> CheckResult:
    try:
        if checkup.states["python3"] != "ok":
            found = "it is installed" if name in survey(checkup.host.machine).programs else None
        else:
            found = checkup.ask(requests.PROGRAM_VERSION, name)
    except ProbeFailed as error:
        # The damaged file is as often in a library that the program needs.
        fix = checkup.apt("--reinstall", name, f"?installed?reverse-depends(?exact-name({name}))")
        return CheckResult("error", f"{name} does not run: {error.message}", fix)
    if found is None:
        return CheckResult("error", f"{name} is not installed", checkup.install(name))
    return CheckResult("ok", found.partition("\n")[0])


def _for_triton(checkup: Checkup) -> CheckState:
    return "error" if checkup.has_gpu else "warning"
