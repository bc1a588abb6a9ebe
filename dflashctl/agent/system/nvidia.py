"""Ask nvidia-smi about the GPUs, and /proc about the processes that have them open."""

from __future__ import annotations

import re
import time
from itertools import count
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
_NO_DEVICE, _OFF_THE_BUS = 6, 15
# This line stands in place of a lost card's row. Older drivers give only the card's bus address.
_NO_HANDLE = re.compile(r"Unable to determine the device handle for GPU(?: ?(\d{1,3}): )?.*")
LOOK_FOR_XID = "look for `Xid` in `dmesg` on the machine with the GPUs; it may need a reboot"
_HINTS = {
    "version mismatch": "install the same version of the NVIDIA libraries here as the kernel "
    "module in /proc/driver/nvidia/version; after a driver upgrade, reboot",
    "couldn't communicate": "load the driver with `modprobe nvidia` (for a container: on the "
    "Proxmox host), and check that /dev/nvidia* is passed through",
    "couldn't find libnvidia-ml": "install the driver's libraries here, in the module's version",
}
_DEVICE = re.compile(r"/dev/nvidia(\d+)$")


def read_gpus(place: Place, processes: bool = True) -> list[Gpu]:
    """Return the GPUs, or none if there is no nvidia-smi. A broken driver raises DriverError."""
    program = find_program("nvidia-smi", place)
    if not program:
        return []
    deadline = time.monotonic() + _TIMEOUT
    fields = (_GPUS, _APPS) if processes else (_GPUS,)
    try:
        queries = [Child([program, f, "--format=csv,noheader,nounits"]) for f in fields]
    except OSError as error:
        hint = f"if {program} is damaged, install the driver's tools again"
        raise DriverError(f"nvidia-smi did not start: {error.strerror}", hint) from None
    answers = [query.finish(deadline) for query in queries]
    gpus = parse_gpus(*answers[0])
    if processes:
        apps_code, apps = answers[1]
        if apps_code is None and not any(gpu["fault"] for gpu in gpus):
            raise _no_answer()
        _add_processes(gpus, apps)
    return gpus


def parse_gpus(code: int | None, output: str) -> list[Gpu]:
    """Read nvidia-smi's answer. A lost card among others has a `fault`, whatever the exit code."""
    if code is None:
        raise _no_answer()
    gpus = [_gpu(cells) for cells in _rows(output, 10) if cells[0].isdigit()]
    lost = list(_NO_HANDLE.finditer(output))
    for line in sorted(lost, key=lambda line: not line[1]) if gpus else []:
        listed = {gpu["index"] for gpu in gpus}
        index = line[1] or next(str(n) for n in count() if n not in listed)
        gpus.append({**_gpu([index, *[""] * 9]), "fault": line[0].strip()})
    if any(gpu["fault"] for gpu in gpus) or (code in (0, _NO_DEVICE) and not lost):
        return sorted(gpus, key=lambda gpu: gpu["index"])
    said, is_lost = " ".join(output.split()), bool(lost) or code == _OFF_THE_BUS
    raise DriverError(
        f"a GPU is lost, and nvidia-smi says: {said}"
        if is_lost
        else f"nvidia-smi failed with exit code {code}: {said}",
        next((hint for text, hint in _HINTS.items() if text in output), LOOK_FOR_XID),
        output,
        lost=is_lost,
    )


def _no_answer() -> DriverError:
    return DriverError(
        f"nvidia-smi gave no answer in {_TIMEOUT} s",
        "the driver is stuck: look for `Xid` in `dmesg` on the machine with the GPUs",
        hung=True,
    )


def _add_processes(gpus: list[Gpu], output: str) -> None:
    for uuid, pid, memory, name in _rows(output, 4):
        process: GpuProcess = {
            "pid": int(pid) if pid.isdigit() else 0,
            "name": _text(name),
            "memory_used_mib": _whole(memory),
        }
        for gpu in gpus:
            if gpu["uuid"] == uuid:
                gpu["processes"].append(process)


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
