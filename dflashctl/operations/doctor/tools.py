"""The programs that a job needs: bash, tmux, its interpreter, and a compiler with headers."""

from dflashctl.agent.common.host_facts import Compiler
from dflashctl.host.shell.packages import survey
from dflashctl.operations.doctor.context import CheckResult, CheckState, Checkup


def bash(checkup: Checkup) -> CheckResult:
    return _program(checkup, "bash", "--version")


def tmux(checkup: Checkup) -> CheckResult:
    return _program(checkup, "tmux", "-V")


def python(checkup: Checkup) -> CheckResult:
    checkup.python = facts = checkup.ask("interpreter")
    if facts is None:
        return CheckResult(
            "error",
            f"the job's interpreter {checkup.job['python']} is not on the host",
            f"{checkup.setup}\nor point `python` in hosts.yaml at one that is",
        )
    return CheckResult("ok", f"Python {facts['version']} at {facts['path']}")


def compiler(checkup: Checkup) -> CheckResult:
    found: Compiler = checkup.ask("compiler")
    fix = checkup.install("build-essential")
    if checkup.job["env"].get("CC"):
        fix = "correct or remove CC under `env` in hosts.yaml"
    if not found["path"]:
        message = f"there is no {found['name']}, which Triton and torch.compile need"
        return CheckResult(_for_triton(checkup), message, fix)
    if failure := found["failure"]:
        message = f"{found['path']} does not compile C: {failure['detail']}"
        return CheckResult(_for_triton(checkup), message, fix)
    if not found["has_cxx"]:
        message = "there is no C++ compiler, which CPU kernels and extension builds need"
        return CheckResult("warning", message, checkup.install("build-essential"))
    return CheckResult("ok", found["path"])


def headers(checkup: Checkup) -> CheckResult:
    facts = checkup.python
    assert facts
    version = ".".join(facts["version"].split(".")[:2])
    fix = f"reinstall that Python with its headers, or make an environment anew: {checkup.setup}"
    if facts["from_distribution"]:
        fix = checkup.install(f"python{version}-dev")
    if not facts["has_headers"]:
        message = f"there is no Python.h in {facts['include']}, which Triton needs"
        return CheckResult(_for_triton(checkup), message, fix)
    if checkup.states["compiler"] == "ok":
        found: Compiler = checkup.ask("compiler", facts["include"])
        if failure := found["failure"]:
            return CheckResult(
                _for_triton(checkup), f"Python.h does not compile: {failure['detail']}", fix
            )
    return CheckResult("ok", f"{facts['include']}/Python.h")


def _program(checkup: Checkup, name: str, version_flag: str) -> CheckResult:
    if checkup.states["python3"] != "ok":
        if name in survey(checkup.host.machine).programs:
            return CheckResult("ok", "it is installed")
    elif answer := checkup.ask("program", f"{name} {version_flag}"):
        output, failure = answer
        if not failure:
            return CheckResult("ok", output.partition("\n")[0])
        fix = checkup.as_root("apt-get", "install", "-y", "--reinstall", name)
        return CheckResult("error", f"{name} does not run: {failure['detail']}", fix)
    return CheckResult("error", f"{name} is not installed", checkup.install(name))


def _for_triton(checkup: Checkup) -> CheckState:
    return "error" if checkup.has_gpu else "warning"
