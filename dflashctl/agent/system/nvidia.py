"""Ask nvidia-smi about the GPUs, and /proc about the processes that have them open."""

from __future__ import annotations

import re
import time
from pathlib import Path

from ..common.errors import DriverError
from ..common.messages import Gpu, GpuProcess, Place
from .child import Child
from .environment import find_program
from .processes import Process

# Use only long-established fields, since an unknown one fails the query. `name` may hold commas.
_GPUS = (
    "--query-gpu=index,uuid,driver_version,memory.used,memory.total,utilization.gpu,"
    "temperature.gpu,power.draw,power.limit,name"
)
_APPS = "--query-compute-apps=gpu_uuid,pid,used_memory,process_name"
_TIMEOUT = 10
_NO_DEVICE = 6
_HINTS = {
    "version mismatch": "install the same version of the NVIDIA libraries here as the kernel "
    "module in /proc/driver/nvidia/version; after a driver upgrade, reboot",
    "couldn't communicate": "load the driver with `modprobe nvidia` (for a container: on the "
    "Proxmox host), and check that /dev/nvidia* is passed through",
    "couldn't find libnvidia-ml": "install the driver's libraries here, in the module's version",
}
_DEVICE = re.compile(r"/dev/nvidia(\d+)$")


def read_gpus(place: Place) -> list[Gpu]:
    """Return the GPUs, or none if there is no nvidia-smi. A broken driver raises DriverError."""
    program = find_program("nvidia-smi", place)
    if not program:
        return []
    deadline = time.monotonic() + _TIMEOUT
    queries = [Child([program, f, "--format=csv,noheader,nounits"]) for f in (_GPUS, _APPS)]
    (code, output), (apps_code, apps) = (query.finish(deadline) for query in queries)
    if code is None or apps_code is None:
        raise DriverError(
            f"nvidia-smi gave no answer in {_TIMEOUT} s",
            "the driver is stuck: look for `Xid` in `dmesg` on the machine with the GPUs",
        )
    if code == _NO_DEVICE:
        return []
    if code != 0:
        hint = next((hint for text, hint in _HINTS.items() if text in output), None)
        raise DriverError(
            f"nvidia-smi failed with exit code {code}: {' '.join(output.split())}",
            hint or "look for `Xid` in `dmesg` on the machine with the GPUs; it may need a reboot",
            output,
        )
    gpus = [_gpu(cells) for cells in _rows(output, 10) if cells[0].isdigit()]
    for uuid, pid, memory, name in _rows(apps if apps_code == 0 else "", 4):
        process: GpuProcess = {
            "pid": int(pid) if pid.isdigit() else 0,
            "name": _text(name),
            "memory_used_mib": _whole(memory),
        }
        for gpu in gpus:
            if gpu["uuid"] == uuid:
                gpu["processes"].append(process)
    return gpus


def open_devices(process: Process) -> set[int]:
    """Return the N of each /dev/nvidiaN that a process has open."""
    return {int(found[1]) for found in map(_DEVICE.match, process.open_files()) if found}


def device_number(gpu: Gpu) -> int:
    """Return the N of a GPU's /dev/nvidiaN, which is not always its index."""
    for information in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        text = information.read_text(errors="replace")
        if gpu["uuid"] and gpu["uuid"] in text and (n := re.search(r"Minor:\s*(\d+)", text)):
            return int(n[1])
    return gpu["index"]


def _rows(output: str, width: int) -> list[list[str]]:
    rows = ([cell.strip() for cell in line.split(",", width - 1)] for line in output.splitlines())
    return [row for row in rows if len(row) == width]


def _gpu(cells: list[str]) -> Gpu:
    index, uuid, driver, used, total, load, temperature, power, limit, name = cells
    return {
        "index": int(index),
        "uuid": _text(uuid),
        "name": _text(name),
        "driver_version": _text(driver),
        "memory_used_mib": _whole(used),
        "memory_total_mib": _whole(total),
        "utilization": _whole(load),
        "temperature_c": _whole(temperature),
        "power_w": _number(power),
        "power_limit_w": _number(limit),
        "fault": next((cell[1:-1] for cell in cells if cell.startswith("[GPU ")), None),
        "processes": [],
        "holders": [],
    }


def _text(cell: str) -> str | None:
    """Return a cell's text, or None for a placeholder such as `[N/A]` or `[GPU is lost]`."""
    return None if cell.startswith("[") or not cell else cell


def _number(cell: str) -> float | None:
    return float(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else None


def _whole(cell: str) -> int | None:
    number = _number(cell)
    return None if number is None else round(number)
