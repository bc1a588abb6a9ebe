"""The host's GPUs, the processes that hold them, and warnings about their state."""

from __future__ import annotations

import glob

from ..common.messages import HELD_MIB, NEARLY_FULL, Gpu, GpuReport, Place
from ..common.text import some
from ..system.environment import TAG_VARIABLE, find_program
from ..system.nvidia import device_number, open_devices, read_gpus
from ..system.processes import all_processes

_BUSY_PERCENT = 50
_IDLE_PERCENT = 5


def gpu_report(place: Place) -> GpuReport:
    gpus = read_gpus(place)
    if gpus:
        add_holders(gpus)
    warnings = gpu_warnings(gpus)
    if not find_program("nvidia-smi", place) and glob.glob("/dev/nvidia[0-9]*"):
        warnings.append("/dev/nvidia* exists but nvidia-smi does not: install the driver's tools")
    return {"gpus": gpus, "warnings": warnings}


def gpu_warnings(gpus: list[Gpu]) -> list[str]:
    busy = [str(gpu["index"]) for gpu in gpus if (gpu["utilization"] or 0) >= _BUSY_PERCENT]
    warnings = []
    for gpu in gpus:
        name = f"GPU {gpu['index']}"
        used, total, load = gpu["memory_used_mib"], gpu["memory_total_mib"], gpu["utilization"]
        if gpu["fault"]:
            warnings.append(f"{name} reports '{gpu['fault']}': reset it, or reboot its machine")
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
