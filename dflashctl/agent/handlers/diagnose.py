"""The host's half of `diagnose`: a run's verdict, plus findings about its GPUs."""

from __future__ import annotations

import math

from ..common import requests
from ..common.errors import DriverError
from ..common.messages import ENDED_STATES, HELD_MIB, Finding, Gpu, RunStatus
from ..common.text import some
from ..health.gpus import add_holders, describe_fault
from ..health.judge import Judge, status_of
from ..health.reporting import settled
from ..logs.failures import as_warning, finding, observed
from ..logs.signatures import identify
from ..store.context import Context, handles
from ..store.lookup import chosen
from ..store.runs import Run
from ..system.nvidia import read_gpus
from ..system.processes import all_processes


@handles(requests.DIAGNOSE)
def diagnose(context: Context, which: requests.Which) -> RunStatus:
    run = chosen(context, which)
    if not isinstance(run, Run):
        return status_of(run)
    judge = Judge(run)
    judge.cpu_seconds = math.inf
    status = settled(context, judge)
    if status["state"] not in ("succeeded", "stopped"):
        known = {found["id"] for found in status["findings"]}
        notes = _gpu_findings(context, run, status)
        status["findings"] += [note for note in notes if note["id"] not in known]
    return status


def _gpu_findings(context: Context, run: Run, status: RunStatus) -> list[Finding]:
    try:
        gpus = read_gpus(context.place)
    except DriverError as error:
        return [as_warning(finding(_kind_of(error), error.message, error.hint))]
    add_holders(gpus)
    own = {process.pid for process in run.job(all_processes())}
    in_use = [gpu for gpu in gpus if any(h["pid"] in own for h in gpu["holders"])]
    if run.record["gpus"] is not None:
        gpus = [gpu for gpu in gpus if gpu["index"] in run.record["gpus"]]
    elif in_use:
        gpus = in_use
    notes = [as_warning(observed("gpu-lost", describe_fault(gpu))) for gpu in gpus if gpu["fault"]]
    ended = status["state"] in ENDED_STATES and not own
    return notes + [
        finding("gpu-shared", text) for gpu in gpus if (text := _other_holders(gpu, own, ended))
    ]


def _kind_of(error: DriverError) -> str:
    if error.lost or error.hung:
        return "gpu-lost" if error.lost else "gpu-unresponsive"
    known = identify(error.output)
    return known[0].id if known else "cuda-unavailable"


def _other_holders(gpu: Gpu, own: set[int], ended: bool) -> str | None:
    used = gpu["memory_used_mib"] or 0
    if used < HELD_MIB:
        return None
    others = [
        f"{holder['command']} (pid {holder['pid']}{', tag ' + tag if tag else ''})"
        for holder in gpu["holders"]
        for tag in [holder["tag"]]
        if holder["pid"] not in own
    ]
    in_use = f"GPU {gpu['index']} has {used} MiB in use"
    if others:
        return f"{in_use}, and is held by {some(others)}"
    # In a container, nvidia-smi also lists the processes of the Proxmox host and other containers.
    if ended or len(gpu["processes"]) > len(gpu["holders"]):
        return f"{in_use}, and is held by a process that cannot be seen from here"
    return None
