"""`doctor`: run every check from the laptop to torch, and give each failure its fix."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

from dflashctl.agent.common.errors import DflashctlError
from dflashctl.agent.common.text import redact
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations.doctor import boot_unit, capacity, connection, gpu, tools, torch_stack
from dflashctl.operations.doctor.context import CheckResult, CheckState, Checkup

DEFAULT_TIMEOUT = 120.0


class Check(TypedDict):
    id: str
    state: CheckState
    message: str
    fix: str | None


class DoctorReport(TypedDict):
    fit: bool
    checks: list[Check]


class _Step(NamedTuple):
    id: str
    run: Callable[[Checkup], CheckResult]
    needs: str | None  # the check is skipped if this other check, or one that it needs, failed


_CHECKS = (
    _Step("env", connection.variables, None),
    _Step("ssh", connection.ssh, None),
    _Step("host-key", connection.host_key, "ssh"),
    _Step("login", connection.login, "host-key"),
    _Step("pct", connection.pct, "login"),
    _Step("container", connection.container, "pct"),
    _Step("python3", connection.python3, "container"),
    _Step("bash", tools.bash, "container"),
    _Step("tmux", tools.tmux, "container"),
    _Step("python", tools.python, "python3"),
    _Step("workspace", capacity.workspace, "python3"),
    _Step("copy-to", capacity.copy_to, "python3"),
    _Step("links", capacity.links, "python3"),
    _Step("disk", capacity.disk, "python3"),
    _Step("shm", capacity.shared_memory, "python3"),
    _Step("memory", capacity.memory, "python3"),
    _Step("hostname", connection.hostname, "python3"),
    _Step("on-reboot", boot_unit.boot_unit, "python3"),
    _Step("driver", gpu.driver, "python3"),
    _Step("devices", gpu.devices, "python3"),
    _Step("libraries", gpu.libraries, "python3"),
    _Step("nvidia-smi", gpu.nvidia_smi, "python3"),
    _Step("cuda", gpu.cuda, "python3"),
    _Step("torch", torch_stack.torch, "python"),
    _Step("torch-cuda", torch_stack.cuda_build, "torch"),
    _Step("torchrun", torch_stack.torchrun, "torch"),
    _Step("compiler", tools.compiler, "python3"),
    _Step("headers", tools.headers, "python"),
    _Step("extensions", torch_stack.extensions, "torch"),
)
CHECK_IDS = tuple(step.id for step in _CHECKS)


def doctor(host: Host, on_check: Callable[[Check], None], timeout: float) -> DoctorReport:
    """Run every check in a fixed order. `timeout` is the seconds that one probe may take."""
    config = host.config
    checkup = Checkup(
        host, timeout, {"python": config.python, "env": {}, "secrets": config.secrets}
    )
    checks: list[Check] = []
    causes: dict[str | None, str] = {}  # for each failed or skipped check, the failed one
    lost: str | None = None
    for step in _CHECKS:
        if cause := lost or causes.get(step.needs):
            result = CheckResult("skipped", f"`{cause}` failed")
        else:
            try:
                result = step.run(checkup)
            except DflashctlError as error:
                result = CheckResult("error", error.message, error.hint)
                lost = step.id if isinstance(error, ConnectionLost) else None
        if cause or result.state == "error":
            causes[step.id] = cause or step.id
        checkup.states[step.id] = result.state
        message, fix = (redact(text or "", config.secrets) for text in (result.message, result.fix))
        checks.append(Check(id=step.id, state=result.state, message=message, fix=fix or None))
        on_check(checks[-1])
    return {"fit": not causes, "checks": checks}
