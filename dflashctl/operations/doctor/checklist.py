"""`doctor`: walk the chain from the laptop to torch, and give each failure its fix."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

from dflashctl.agent.common.errors import DflashctlError
from dflashctl.config.variables import secrets_in
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations.doctor import capacity, connection, gpu, tools, torch_stack
from dflashctl.operations.doctor.context import CheckResult, CheckState, Checkup
from dflashctl.operations.redaction import Mask

DEFAULT_TIMEOUT = 120.0


class Check(TypedDict):
    id: str
    state: CheckState
    message: str
    fix: str | None


class DoctorReport(TypedDict):
    fit: bool
    checks: list[Check]


class _Link(NamedTuple):
    id: str
    judge: Callable[[Checkup], CheckResult]
    needs: str | None  # skipped when this one is an error, or was skipped because of one


_CHECKS = (
    _Link("env", connection.variables, None),
    _Link("ssh", connection.ssh, None),
    _Link("host-key", connection.host_key, "ssh"),
    _Link("login", connection.login, "host-key"),
    _Link("pct", connection.pct, "login"),
    _Link("container", connection.container, "pct"),
    _Link("python3", connection.python3, "container"),
    _Link("bash", tools.bash, "container"),
    _Link("tmux", tools.tmux, "container"),
    _Link("python", tools.python, "python3"),
    _Link("workspace", capacity.workspace, "python3"),
    _Link("disk", capacity.disk, "python3"),
    _Link("shm", capacity.shared_memory, "python3"),
    _Link("memory", capacity.memory, "python3"),
    _Link("driver", gpu.driver, "python3"),
    _Link("devices", gpu.devices, "python3"),
    _Link("libraries", gpu.libraries, "python3"),
    _Link("nvidia-smi", gpu.nvidia_smi, "python3"),
    _Link("cuda", gpu.cuda, "python3"),
    _Link("torch", torch_stack.torch, "python"),
    _Link("torch-cuda", torch_stack.cuda_build, "torch"),
    _Link("compiler", tools.compiler, "python3"),
    _Link("headers", tools.headers, "python"),
    _Link("extensions", torch_stack.extensions, "torch"),
)
CHECK_IDS = tuple(link.id for link in _CHECKS)


def doctor(
    host: Host, on_check: Callable[[Check], None] | None = None, timeout: float = DEFAULT_TIMEOUT
) -> DoctorReport:
    """Every check, always in one order. `patience` is the seconds that one probe may take."""
    config, mask = host.config, Mask(host.config)
    secrets = secrets_in(config.settings.env.values())
    checkup = Checkup(host, timeout, {"python": config.python, "env": {}, "secrets": secrets})
    checks: list[Check] = []
    causes: dict[str | None, str] = {}  # a check, and the error that it stands or falls with
    lost: str | None = None
    for link in _CHECKS:
        if cause := lost or causes.get(link.needs):
            verdict = CheckResult("skipped", f"`{cause}` failed")
        else:
            try:
                verdict = link.judge(checkup)
            except DflashctlError as error:
                verdict = CheckResult("error", error.message, error.hint)
                lost = link.id if isinstance(error, ConnectionLost) else None
        if cause or verdict.state == "error":
            causes[link.id] = cause or link.id
        checkup.states[link.id] = verdict.state
        check: Check = {
            "id": link.id,
            "state": verdict.state,
            "message": mask.text(verdict.message),
            "fix": mask.text(verdict.fix) if verdict.fix else None,
        }
        checks.append(check)
        if on_check:
            on_check(check)
    return {"fit": not causes, "checks": checks}
