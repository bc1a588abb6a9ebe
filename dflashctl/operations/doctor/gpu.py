"""Checks of the GPU stack, from the kernel module to a real cuInit."""

import re

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import DriverError, HostError, ProbeFailed
from dflashctl.agent.common.host_facts import Cuda
from dflashctl.agent.common.text import count, some
from dflashctl.operations.doctor.context import CheckResult, Checkup

_NO_GPU = CheckResult("skipped", "there is no GPU")
_UVM = "/dev/nvidia-uvm"
_ABSENT = {"ENOENT": "missing", "ENOTCHR": "an empty file, not a device"}
_CLOSED = {
    "EPERM": "forbidden by the device cgroup",
    "EACCES": "not accessible to this user",
    "ENXIO": "a device that no driver serves",
    "ENODEV": "a device that no driver serves",
}
_NO_DEVICE, _NEEDS_FABRIC = 100, 802
_WRONG_LIBRARY = (34, 803, 804)  # a stub, another version, a compatibility package


def driver(checkup: Checkup) -> CheckResult:
    checkup.driver = facts = checkup.ask(requests.DRIVER)
    checkup.has_gpu = bool(facts["version"] or facts["gpus_on_bus"] or facts["has_devices"])
    if facts["version"]:
        return CheckResult("ok", f"the kernel module is {facts['version']}")
    if checkup.has_gpu:
        gpus = count(facts["gpus_on_bus"], "NVIDIA GPU")
        sign = f"the machine has {gpus}" if facts["gpus_on_bus"] else "/dev/nvidia* exists"
        return CheckResult(
            "error",
            f"{sign}, but the kernel module is not loaded",
            f"{checkup.outside('modprobe', 'nvidia')}\n"
            f"if that fails after a kernel upgrade: {checkup.outside('dkms', 'autoinstall')}",
        )
    try:
        checkup.has_gpu = bool(checkup.ask(requests.NVIDIA_SMI))
    except HostError as error:  # the driver's tools may be installed on a machine with no GPU
        checkup.has_gpu = isinstance(error, DriverError) and error.lost
    if checkup.has_gpu:  # as under WSL
        return CheckResult("ok", "nvidia-smi lists GPUs, though /proc shows no kernel module")
    return CheckResult(
        "warning",
        "there is no NVIDIA GPU, so jobs run on the CPU",
        f"if there should be one, look for it: {checkup.outside('lspci', '-d', '10de:')}",
    )


def devices(checkup: Checkup) -> CheckResult:
    if skipped := _without_module(checkup):
        return skipped
    try:
        faults = checkup.ask(requests.DEVICES)
    except ProbeFailed as error:
        return CheckResult(
            "error", f"opening /dev/nvidia*: {error.message}", _look_for_xid(checkup)
        )
    there = checkup.node.nvidia_devices if checkup.node else []
    if not any(map(_is_gpu_device, faults)):
        faults |= dict.fromkeys(list(filter(_is_gpu_device, there)) or ["/dev/nvidia0"], "ENOENT")
    broken = {path: fault for path, fault in sorted(faults.items()) if fault}
    if not broken:
        return CheckResult("ok", f"{some(sorted(faults), 10)} open")
    words = _ABSENT | _CLOSED
    message = "; ".join(f"{path} is {words.get(fault, fault)}" for path, fault in broken.items())
    # A container may have been given only some of the GPUs.
    usable = any(_is_gpu_device(path) and not fault for path, fault in faults.items())
    partly = usable and all(map(_is_gpu_device, broken))
    return CheckResult(
        "warning" if partly else "error", message, _device_fix(checkup, broken, there)
    )


def libraries(checkup: Checkup) -> CheckResult:
    if skipped := _without_module(checkup):
        return skipped
    assert checkup.driver
    module = checkup.driver["version"]
    library = checkup.ask(requests.LIBRARY)
    if library is None:
        message = f"there is no libcuda.so.1 for the kernel module {module}"
        return CheckResult("error", message, _install_libraries(checkup))
    path, version = library["path"], library["version"]
    if "/stubs/" in path:
        fix = "take that folder out of LD_LIBRARY_PATH, under `env` in hosts.yaml"
        return CheckResult("error", f"{path} is the toolkit's stub, which is only for linking", fix)
    # A forward-compatibility package differs on purpose, and cuInit judges it.
    if version and version != module and "/compat/" not in path:
        message = f"{path} is of driver {version}, and the kernel module is {module}"
        return CheckResult("error", message, _install_libraries(checkup))
    return CheckResult("ok", path)


def nvidia_smi(checkup: Checkup) -> CheckResult:
    if not checkup.has_gpu:
        return _NO_GPU
    try:
        gpus = checkup.ask(requests.NVIDIA_SMI)
    except DriverError as error:
        if error.lost:
            return CheckResult("error", error.message, _look_for_xid(checkup))
        if "version mismatch" not in error.output:
            raise
        return CheckResult("error", error.message, _install_libraries(checkup))
    if gpus is None:
        message = "nvidia-smi is not installed, so `gpus` and `top` show no GPUs"
        return CheckResult("warning", message, _install_libraries(checkup))
    if not gpus:
        return CheckResult("error", "nvidia-smi finds no GPU", _earlier_cause(checkup))
    if lost := [f"GPU {gpu['index']}: {gpu['fault']}" for gpu in gpus if gpu["fault"]]:
        return CheckResult("error", "; ".join(lost), _look_for_xid(checkup))
    names = dict.fromkeys(gpu["name"] or "unnamed" for gpu in gpus)
    return CheckResult("ok", f"{count(len(gpus), 'GPU')}: {', '.join(names)}")


def cuda(checkup: Checkup) -> CheckResult:
    if not checkup.has_gpu:
        return _NO_GPU
    try:
        facts = checkup.ask(requests.CUDA)
    except ProbeFailed as error:
        return CheckResult("error", f"cuInit: {error.message}", _look_for_xid(checkup))
    return judge_cuda(checkup, facts)


def judge_cuda(checkup: Checkup, facts: Cuda) -> CheckResult:
    if facts["load_error"]:
        message = f"the driver's library does not load: {facts['load_error']}"
        return CheckResult("error", message, _install_libraries(checkup))
    code = facts["code"]
    if code == 0:
        checkup.cuda = facts
        version = f"{facts['version'] // 1000}.{facts['version'] % 1000 // 10}"
        return CheckResult("ok", f"cuInit finds {count(facts['devices'], 'GPU')}; CUDA {version}")
    if code == _NO_DEVICE and "CUDA_VISIBLE_DEVICES" in checkup.job["env"]:
        fix = "correct CUDA_VISIBLE_DEVICES under `env` in hosts.yaml"
    elif code == _NEEDS_FABRIC:
        fix = checkup.outside("systemctl", "start", "nvidia-fabricmanager")
    elif code in _WRONG_LIBRARY:
        fix = _install_libraries(checkup)
    else:
        fix = _earlier_cause(checkup)
    return CheckResult("error", f"cuInit fails with {facts['name'] or 'an error'} ({code})", fix)


def _without_module(checkup: Checkup) -> CheckResult | None:
    if not checkup.has_gpu:
        return _NO_GPU
    loaded = checkup.driver and checkup.driver["version"]
    return None if loaded else CheckResult("skipped", "there is no kernel module to compare with")


def _is_gpu_device(path: str) -> bool:
    return bool(re.fullmatch(r"/dev/nvidia\d+", path))


def _device_fix(checkup: Checkup, broken: dict[str, str], there: list[str]) -> str:
    steps = []
    if unmade := [path for path in broken if path not in there]:
        flags = ["-u"] if _UVM in unmade else []
        steps.append(f"make them: {checkup.outside('nvidia-modprobe', '-c', '0', *flags)}")
    if checkup.container is None:
        return "\n".join(steps) or f"see who may open them: {checkup.inside('ls', '-l', *broken)}"
    passed = " ".join(v for key, v in checkup.container.items() if re.fullmatch(r"dev\d+", key))
    if new := [path for path in broken if path not in re.split(r"[ ,=]", passed)]:
        free = (f"--dev{n}" for n in range(256) if f"dev{n}" not in checkup.container)
        words = [word for pair in zip(free, new, strict=False) for word in pair]
        steps.append(f"pass them through: {checkup.pct('set', *words)}")
    return "\n".join(
        [*steps, f"restart the container, which ends its runs: {checkup.pct('reboot')}"]
    )


def _install_libraries(checkup: Checkup) -> str:
    version = checkup.driver and checkup.driver["version"]
    if not version:
        return "load the kernel module first, and install the libraries of its version"
    if checkup.container is None:
        return (
            f"after a driver upgrade, reboot: {checkup.outside('reboot')}\n"
            f"otherwise install the libraries of driver {version} there"
        )
    installer = f"NVIDIA-Linux-x86_64-{version}.run"
    command = checkup.inside("sh", f"/root/{installer}", "--no-kernel-module", "--silent")
    return f"put {installer} in the container's /root, then: {command}"


def _earlier_cause(checkup: Checkup) -> str:
    for check in ("driver", "devices", "libraries"):
        if checkup.states.get(check) == "error":
            return f"fix `{check}` first"
    return _look_for_xid(checkup)


def _look_for_xid(checkup: Checkup) -> str:
    return f"look for Xid here; the machine may need a reboot: {checkup.outside('dmesg', '-T')}"
