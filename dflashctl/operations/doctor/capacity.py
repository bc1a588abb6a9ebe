"""Checks that a job has enough space: the workspace, the disks, /dev/shm and memory."""

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import SPARE_BYTES
from dflashctl.agent.common.text import count, size
from dflashctl.operations.doctor.context import CheckResult, Checkup

_SMALL_DISK = 10_000_000_000  # torch with CUDA, or one checkpoint
_SMALL_SHM = 1_000_000_000
_SMALL_MEMORY = 4_000_000_000


def workspace(checkup: Checkup) -> CheckResult:
    return CheckResult("ok", checkup.ask(requests.WORKSPACE))


def disk(checkup: Checkup) -> CheckResult:
    disks = checkup.ask(requests.DISKS)
    if not disks:
        return CheckResult("skipped", "the file systems do not say")
    message = ", ".join(f"{size(disk['free'])} free at {disk['path']}" for disk in disks)
    least = min(disks, key=lambda disk: disk["free"])
    if least["free"] >= _SMALL_DISK:
        return CheckResult("ok", message)
    fix = f"see what fills it: {checkup.inside('du', '-xh', '--max-depth=2', least['path'])}"
    if least["on_root"] and (resize := checkup.pct("resize", "rootfs", "+50G")):
        fix += f"\nor enlarge it: {resize}"
    return CheckResult("error" if least["free"] < SPARE_BYTES else "warning", message, fix)


def shared_memory(checkup: Checkup) -> CheckResult:
    shm = checkup.ask(requests.SHARED_MEMORY)
    if shm is None:
        return CheckResult(
            "error",
            "/dev/shm is missing or read-only, and data loaders and NCCL need it",
            checkup.as_root("mount", "--mkdir", "-t", "tmpfs", "-o", "size=16G", "shm", "/dev/shm"),
        )
    if not shm["total"] or shm["free"] is None:
        return CheckResult("ok", "/dev/shm has no limit")
    message = f"{size(shm['free'])} free of {size(shm['total'])}"
    if shm["free"] >= _SMALL_SHM:
        return CheckResult("ok", message)
    fix = checkup.as_root("mount", "-o", "remount,size=16G", "/dev/shm")
    if shm["total"] >= 2 * _SMALL_SHM:
        fix = f"see what fills it: {checkup.inside('ls', '-lS', '/dev/shm')}"
    return CheckResult("warning", f"{message}, which is too little for data loaders and NCCL", fix)


def memory(checkup: Checkup) -> CheckResult:
    facts = checkup.ask(requests.MEMORY)
    # Proxmox sets its limit on a cgroup above those that the container sees.
    configured = (checkup.container or {}).get("memory", "")
    limits = [facts["total"], facts["limit"], int(configured) << 20 if configured.isdigit() else 0]
    limit = min(filter(None, limits), default=None)
    if limit is None:
        return CheckResult("skipped", "the host does not say")
    message = f"a job may use {size(limit)}"
    fix = checkup.pct("set", "--memory", str(max(32768, 2 * (limit >> 20))))
    fix = fix or "raise the memory limit of this user or machine"
    if limit < _SMALL_MEMORY:
        return CheckResult("warning", f"{message}, which is too little for torch and a model", fix)
    if kills := facts["oom_kills"]:
        return CheckResult("warning", f"{message}, and it has had {count(kills, 'OOM kill')}", fix)
    return CheckResult("ok", message)
