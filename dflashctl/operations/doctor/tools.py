"""The programs that a job needs: bash, tmux, its interpreter, and a compiler with headers."""

from dflashctl.agent.common.host_facts import Compiler
from dflashctl.host.shell.packages import survey
from dflashctl.operations.doctor.context import CheckState, Verdict, Visit


def bash(visit: Visit) -> Verdict:
    return _program(visit, "bash", "--version")


def tmux(visit: Visit) -> Verdict:
    return _program(visit, "tmux", "-V")


def python(visit: Visit) -> Verdict:
    visit.python = facts = visit.ask("interpreter")
    if facts is None:
        return Verdict(
            "error",
            f"the job's interpreter {visit.job['python']} is not on the host",
            f"{visit.setup}\nor point `python` in hosts.yaml at one that is",
        )
    return Verdict("ok", f"Python {facts['version']} at {facts['path']}")


def compiler(visit: Visit) -> Verdict:
    found: Compiler = visit.ask("compiler")
    fix = visit.install("build-essential")
    if visit.job["env"].get("CC"):
        fix = "correct or remove CC under `env` in hosts.yaml"
    if not found["path"]:
        message = f"there is no {found['name']}, which Triton and torch.compile need"
        return Verdict(_for_triton(visit), message, fix)
    if failure := found["failure"]:
        message = f"{found['path']} does not compile C: {failure['said']}"
        return Verdict(_for_triton(visit), message, fix)
    if not found["has_cxx"]:
        message = "there is no C++ compiler, which CPU kernels and extension builds need"
        return Verdict("warning", message, visit.install("build-essential"))
    return Verdict("ok", found["path"])


def headers(visit: Visit) -> Verdict:
    facts = visit.python
    assert facts
    version = ".".join(facts["version"].split(".")[:2])
    fix = f"reinstall that Python with its headers, or make an environment anew: {visit.setup}"
    if facts["from_distribution"]:
        fix = visit.install(f"python{version}-dev")
    if not facts["has_headers"]:
        message = f"there is no Python.h in {facts['include']}, which Triton needs"
        return Verdict(_for_triton(visit), message, fix)
    if visit.states["compiler"] == "ok":
        found: Compiler = visit.ask("compiler", facts["include"])
        if failure := found["failure"]:
            return Verdict(_for_triton(visit), f"Python.h does not compile: {failure['said']}", fix)
    return Verdict("ok", f"{facts['include']}/Python.h")


def _program(visit: Visit, name: str, version_flag: str) -> Verdict:
    if visit.states["python3"] != "ok":
        if name in survey(visit.host.machine).programs:
            return Verdict("ok", "it is installed")
    elif answer := visit.ask("program", f"{name} {version_flag}"):
        output, failure = answer
        if not failure:
            return Verdict("ok", output.partition("\n")[0])
        fix = visit.as_root("apt-get", "install", "-y", "--reinstall", name)
        return Verdict("error", f"{name} does not run: {failure['said']}", fix)
    return Verdict("error", f"{name} is not installed", visit.install(name))


def _for_triton(visit: Visit) -> CheckState:
    return "error" if visit.has_gpu else "warning"
