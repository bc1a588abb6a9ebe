"""From the kernel's module to a real cuInit."""

import re

from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.host_facts import Cuda, Driver, Library
from dflashctl.agent.common.messages import Gpu
from dflashctl.agent.common.text import count, some
from dflashctl.operations.doctor.context import Verdict, Visit

_NO_GPU = Verdict("skipped", "there is no GPU")
_UVM = "/dev/nvidia-uvm"
_ABSENT = {"ENOENT": "missing", "ENOTCHR": "an empty file, not a device"}
_CLOSED = {
    "EPERM": "forbidden by the device cgroup",
    "EACCES": "closed to this user",
    "ENXIO": "a device that no driver serves",
    "ENODEV": "a device that no driver serves",
}
_NO_DEVICE, _NEEDS_FABRIC = 100, 802
_WRONG_LIBRARY = (34, 803, 804)  # a stub, another version, a compatibility package


def driver(visit: Visit) -> Verdict:
    facts: Driver = visit.ask("driver")
    visit.driver = facts
    if facts["version"]:
        visit.has_gpu = True
        return Verdict("ok", f"the kernel module is {facts['version']}")
    if facts["cards_on_bus"] or facts["has_devices"]:
        visit.has_gpu = True
        cards = count(facts["cards_on_bus"], "NVIDIA card")
        sign = f"the machine has {cards}" if facts["cards_on_bus"] else "/dev/nvidia* exists"
        return Verdict(
            "error",
            f"{sign}, but the kernel module is not loaded",
            f"{visit.outside('modprobe', 'nvidia')}\n"
            f"if that fails after a kernel upgrade: {visit.outside('dkms', 'autoinstall')}",
        )
    try:
        visit.has_gpu = bool(visit.ask("cards"))
    except HostError:  # the tools of a driver, on a machine with no card
        visit.has_gpu = False
    if visit.has_gpu:  # as under WSL
        return Verdict("ok", "nvidia-smi lists cards, though /proc shows no kernel module")
    return Verdict(
        "warning",
        "there is no NVIDIA GPU, so jobs run on the CPU",
        f"if there should be one, look for it: {visit.outside('lspci', '-d', '10de:')}",
    )


def devices(visit: Visit) -> Verdict:
    if skipped := _without_module(visit):
        return skipped
    faults, failure = visit.ask("devices")
    if failure:
        return Verdict("error", f"opening /dev/nvidia*: {failure['said']}", _look_for_xid(visit))
    there = visit.node.nvidia_devices if visit.node else []
    if not any(map(_is_card, faults)):
        faults |= dict.fromkeys(list(filter(_is_card, there)) or ["/dev/nvidia0"], "ENOENT")
    broken = {path: fault for path, fault in sorted(faults.items()) if fault}
    if not broken:
        return Verdict("ok", f"{some(sorted(faults), 10)} open")
    words = _ABSENT | _CLOSED
    message = "; ".join(f"{path} is {words.get(fault, fault)}" for path, fault in broken.items())
    # A job may have been given only some of the cards.
    usable = any(_is_card(path) and not fault for path, fault in faults.items())
    partly = usable and all(map(_is_card, broken))
    return Verdict("warning" if partly else "error", message, _mend_devices(visit, broken, there))


def libraries(visit: Visit) -> Verdict:
    if skipped := _without_module(visit):
        return skipped
    assert visit.driver
    module = visit.driver["version"]
    library: Library | None = visit.ask("library")
    if library is None:
        message = f"there is no libcuda.so.1 for the kernel module {module}"
        return Verdict("error", message, _install_libraries(visit))
    path, version = library["path"], library["version"]
    if "/stubs/" in path:
        fix = "take that folder out of LD_LIBRARY_PATH, under `env` in hosts.yaml"
        return Verdict("error", f"{path} is the toolkit's stub, which is only for linking", fix)
    # A forward-compatibility package differs on purpose, and cuInit judges it.
    if version and version != module and "/compat/" not in path:
        message = f"{path} is of driver {version}, and the kernel module is {module}"
        return Verdict("error", message, _install_libraries(visit))
    return Verdict("ok", path)


def nvidia_smi(visit: Visit) -> Verdict:
    if not visit.has_gpu:
        return _NO_GPU
    try:
        cards: list[Gpu] | None = visit.ask("cards")
    except HostError as error:
        if "version mismatch" not in error.message:
            raise
        return Verdict("error", error.message, _install_libraries(visit))
    if cards is None:
        message = "nvidia-smi is not installed, so `gpus` and `top` show no cards"
        return Verdict("warning", message, _install_libraries(visit))
    if not cards:
        return Verdict("error", "nvidia-smi finds no card", _earlier_cause(visit))
    if lost := [f"GPU {card['index']}: {card['fault']}" for card in cards if card["fault"]]:
        return Verdict("error", "; ".join(lost), _look_for_xid(visit))
    names = dict.fromkeys(card["name"] or "unnamed" for card in cards)
    return Verdict("ok", f"{count(len(cards), 'card')}: {', '.join(names)}")


def cuda(visit: Visit) -> Verdict:
    if not visit.has_gpu:
        return _NO_GPU
    facts, failure = visit.ask("probe", "cuda")
    if failure:
        return Verdict("error", f"cuInit: {failure['said']}", _look_for_xid(visit))
    return judge_cuda(visit, facts)


def judge_cuda(visit: Visit, facts: Cuda) -> Verdict:
    if facts["load_error"]:
        message = f"the driver's library does not load: {facts['load_error']}"
        return Verdict("error", message, _install_libraries(visit))
    code = facts["code"]
    if code == 0:
        visit.cuda = facts
        version = f"{facts['version'] // 1000}.{facts['version'] % 1000 // 10}"
        return Verdict("ok", f"cuInit finds {count(facts['devices'], 'card')}; CUDA {version}")
    if code == _NO_DEVICE and "CUDA_VISIBLE_DEVICES" in visit.job["env"]:
        fix = "correct CUDA_VISIBLE_DEVICES under `env` in hosts.yaml"
    elif code == _NEEDS_FABRIC:
        fix = visit.outside("systemctl", "start", "nvidia-fabricmanager")
    elif code in _WRONG_LIBRARY:
        fix = _install_libraries(visit)
    else:
        fix = _earlier_cause(visit)
    return Verdict("error", f"cuInit fails with {facts['name'] or 'an error'} ({code})", fix)


def _without_module(visit: Visit) -> Verdict | None:
    if not visit.has_gpu:
        return _NO_GPU
    loaded = visit.driver and visit.driver["version"]
    return None if loaded else Verdict("skipped", "there is no kernel module to compare with")


def _is_card(path: str) -> bool:
    return bool(re.fullmatch(r"/dev/nvidia\d+", path))


def _mend_devices(visit: Visit, broken: dict[str, str], there: list[str]) -> str:
    steps = []
    if unmade := [path for path in broken if path not in there]:
        flags = ["-u"] if _UVM in unmade else []
        steps.append(f"make them: {visit.outside('nvidia-modprobe', '-c', '0', *flags)}")
    if visit.container is None:
        return "\n".join(steps) or f"see who may open them: {visit.inside('ls', '-l', *broken)}"
    passed = " ".join(v for key, v in visit.container.items() if re.fullmatch(r"dev\d+", key))
    if new := [path for path in broken if path not in re.split(r"[ ,=]", passed)]:
        free = (f"--dev{n}" for n in range(256) if f"dev{n}" not in visit.container)
        words = [word for pair in zip(free, new, strict=False) for word in pair]
        steps.append(f"pass them through: {visit.pct('set', *words)}")
    return "\n".join([*steps, f"restart the container, which ends its runs: {visit.pct('reboot')}"])


def _install_libraries(visit: Visit) -> str:
    version = visit.driver and visit.driver["version"]
    if not version:
        return "load the kernel module first, and install the libraries of its version"
    if visit.container is None:
        return (
            f"after a driver upgrade, reboot: {visit.outside('reboot')}\n"
            f"else install the libraries of driver {version} there"
        )
    installer = f"NVIDIA-Linux-x86_64-{version}.run"
    command = visit.inside("sh", f"/root/{installer}", "--no-kernel-module", "--silent")
    return f"put {installer} in the container's /root, then: {command}"


def _earlier_cause(visit: Visit) -> str:
    for check in ("driver", "devices", "libraries"):
        if visit.states.get(check) == "error":
            return f"mend `{check}` first"
    return _look_for_xid(visit)


def _look_for_xid(visit: Visit) -> str:
    return f"look for Xid here; the machine may need a reboot: {visit.outside('dmesg', '-T')}"
