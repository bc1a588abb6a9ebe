"""The host's GPUs, the processes that hold them, and warnings about their state."""

from __future__ import annotations

import glob

from ..common.errors import DriverError, UsageError
from ..common.messages import HELD_MIB, NEARLY_FULL, Gpu, GpuReport, Place
from ..common.text import some
from ..store.context import Context
from ..system.environment import TAG_VARIABLE, find_program
from ..system.nvidia import LOOK_FOR_XID, device_number, open_devices, read_gpus
from ..system.processes import all_processes

# The values of CUDA_VISIBLE_DEVICES that leave a job no GPU.
NONE_VISIBLE = ("", "-1")

_BUSY_PERCENT = 50
_IDLE_PERCENT = 5
_WITHOUT_GPUS = (
    'for a job that needs no GPU, set CUDA_VISIBLE_DEVICES: "" under `env` in hosts.yaml'
)


def gpu_report(place: Place) -> GpuReport:
    gpus = read_gpus(place)
    if gpus:
        add_holders(gpus)
    warnings = gpu_warnings(gpus)
    if not gpus and glob.glob("/dev/nvidia[0-9]*"):
        warnings.append(
            f"/dev/nvidia* exists but nvidia-smi finds no GPU: {LOOK_FOR_XID}"
            if find_program("nvidia-smi", place)
            else "/dev/nvidia* exists but nvidia-smi does not: install the driver's tools"
        )
    return {"gpus": gpus, "warnings": warnings}


def check_gpus(context: Context, wanted: list[int] | None, env: dict[str, str]) -> list[int] | None:
    """Return the GPUs that a launch names, if any. Refuse one that is absent or lost."""
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible in NONE_VISIBLE:
        return []
    try:
        gpus = read_gpus(context.place, processes=False)
    except DriverError as error:
        if error.lost and not wanted:
            error.hint += f"\n{_WITHOUT_GPUS}"
        if error.lost or wanted:
            raise
        if error.hung:  # a job that names no GPU may need none
            context.notice(f"{error.message}; {error.hint}")
        return None
    present = [str(gpu["index"]) for gpu in gpus]
    if present and (absent := [str(index) for index in wanted or [] if str(index) not in present]):
        raise UsageError(
            f"--gpus names {some(absent)}, and the host has {some(present, 16)}",
            "`dflashctl gpus` lists them",
        )
    if lost := [describe_fault(gpu) for gpu in visible_gpus(gpus, visible) if gpu["fault"]]:
        well = ",".join(str(gpu["index"]) for gpu in gpus if not gpu["fault"])
        other = f"to launch on the others, add --gpus {well}" if well else _WITHOUT_GPUS
        raise DriverError("; ".join(lost), f"{LOOK_FOR_XID}\n{other}", lost=True)
    return wanted or [g["index"] for g in visible_gpus(gpus, visible) if visible] or None


def visible_gpus(gpus: list[Gpu], visible: str | None) -> list[Gpu]:
    """Return the GPUs that this value of CUDA_VISIBLE_DEVICES names, by index or by UUID."""
    if visible is None:
        return gpus
    names = [name.strip() for name in visible.split(",")]
    indexes = {int(name) for name in names if name.isdecimal()}
    for name in (name for name in names if name.startswith("GPU-")):
        named = [gpu for gpu in gpus if (gpu["uuid"] or "").startswith(name)]
        # A lost card does not tell its UUID.
        indexes |= {gpu["index"] for gpu in named or gpus if named or not gpu["uuid"]}
    return [gpu for gpu in gpus if gpu["index"] in indexes]


def describe_fault(gpu: Gpu) -> str:
    return f"GPU {gpu['index']} reports '{gpu['fault']}'"


def gpu_warnings(gpus: list[Gpu]) -> list[str]:
    busy = [str(gpu["index"]) for gpu in gpus if (gpu["utilization"] or 0) >= _BUSY_PERCENT]
    warnings = []
    for gpu in gpus:
        name = f"GPU {gpu['index']}"
        used, total, load = gpu["memory_used_mib"], gpu["memory_total_mib"], gpu["utilization"]
        if gpu["fault"]:
            warnings.append(f"{describe_fault(gpu)}: reset it, or reboot its machine")
        if busy and used and used >= HELD_MIB and load is not None and load <= _IDLE_PERCENT:
            others = f"GPU {busy[0]} is" if len(busy) == 1 else f"GPUs {some(busy, 16)} are"
            warnings.append(
                f"{name} holds {used} MiB but idles at {load}% while {others} busy: "
                "its thread may be dead or starved"
            )
        if used and total and used >= NEARLY_FULL * total:
            warnings.append(
                f"{name} is nearly full ({used} of {total} MiB): a longer batch may not fit"
            )
    return warnings


def add_holders(gpus: list[Gpu]) -> None:
    by_device = {device_number(gpu): gpu for gpu in gpus}
    for process in all_processes():
        if process.name == "nvidia-smi":
            continue
        for device in open_devices(process) & by_device.keys():
            tag = process.environment().get(TAG_VARIABLE)
            by_device[device]["holders"].append(
                {"pid": process.pid, "command": process.label(), "tag": tag}
            )
