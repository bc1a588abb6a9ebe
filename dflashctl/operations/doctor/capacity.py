"""Checks that a job has enough space: its folders, the disks, /dev/shm and memory."""

import math

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import UnmappedOwner
from dflashctl.agent.common.host_facts import MemoryFacts, SharedMemory
from dflashctl.agent.common.messages import SPARE_BYTES
from dflashctl.agent.common.text import count, size, some
from dflashctl.operations.doctor.context import CheckResult, Checkup

_SMALL_DISK = 10_000_000_000  # torch with CUDA, or one checkpoint
_SMALL_SHM = 1_000_000_000
_SMALL_MEMORY = 4_000_000_000
_SHM_OPTIONS = "nosuid,nodev,size=16G"


def workspace(checkup: Checkup) -> CheckResult:
    root = checkup.ask(requests.WORKSPACE)
    try:
        checkup.ask(requests.WORKSPACE_PRIVACY)
    except UnmappedOwner as error:
        return CheckResult("warning", error.message, error.hint)
    return CheckResult("ok", root)


def copy_to(checkup: Checkup) -> CheckResult:
    if not (folder := checkup.host.config.settings.copy_to):
        return CheckResult("skipped", "the host has no `copy_to`")
    checkup.ask(requests.COPY_TO, folder)
    return CheckResult("ok", folder)


def links(checkup: Checkup) -> CheckResult:
    targets = list(checkup.host.config.settings.links.values())
    if not targets:
        return CheckResult("skipped", "the host has no `links`")
    for target in targets:
        checkup.ask(requests.LINK_TARGET, target)
    try:
        for target in targets:
            checkup.ask(requests.LINK_OWNER, target)
    except UnmappedOwner as error:
        return CheckResult("warning", error.message, f"if the job writes there, {error.hint}")
    return CheckResult("ok", some(targets))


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
        options = f"X-mount.mkdir,{_SHM_OPTIONS}"
        return CheckResult(
            "error",
            "/dev/shm is missing or read-only, and data loaders and NCCL need it",
            checkup.as_root("mount", "-t", "tmpfs", "-o", options, "shm", "/dev/shm"),
        )
    message, too_little = "/dev/shm has no limit", "which is too little for data loaders and NCCL"
    if shm["total"] and shm["free"] is not None:
        message = f"{size(shm['free'])} free of {size(shm['total'])}"
        if shm["free"] < _SMALL_SHM:
            return CheckResult("warning", f"{message}, {too_little}", _more_shm(checkup, shm))
    # Its default size is half of the Proxmox host's RAM, whatever the container may use.
    limit = _memory_limit(checkup, checkup.ask(requests.MEMORY))
    if limit and limit < (shm["free"] or math.inf):
        message += f", but its files count against the {size(limit)} of memory"
        if limit < _SMALL_SHM:
            return CheckResult("warning", f"{message}, {too_little}", _more_memory(checkup, limit))
    return CheckResult("ok", message)


def memory(checkup: Checkup) -> CheckResult:
    facts = checkup.ask(requests.MEMORY)
    limit = _memory_limit(checkup, facts)
    if limit is None:
        return CheckResult("skipped", "the host does not say")
    message, fix = f"a job may use {size(limit)}", _more_memory(checkup, limit)
    if limit < _SMALL_MEMORY:
        return CheckResult("warning", f"{message}, which is too little for torch and a model", fix)
    if kills := facts["oom_kills"]:
        return CheckResult("warning", f"{message}, and it has had {count(kills, 'OOM kill')}", fix)
    return CheckResult("ok", message)


def _more_shm(checkup: Checkup, shm: SharedMemory) -> str:
    if shm["total"] >= 2 * _SMALL_SHM:
        return f"see what fills it: {checkup.inside('ls', '-lS', '/dev/shm')}"
    # Otherwise mount repeats the old `uid=100000`, which an unprivileged container cannot name.
    options = f"remount,{_SHM_OPTIONS}"
    return checkup.as_root("mount", "--options-mode", "ignore", "-o", options, "/dev/shm")


def _memory_limit(checkup: Checkup, facts: MemoryFacts) -> int | None:
    # Proxmox sets its limit on a cgroup above those that the container sees.
    configured = (checkup.container or {}).get("memory", "")
    limits = [facts["total"], facts["limit"], int(configured) << 20 if configured.isdigit() else 0]
    return min(filter(None, limits), default=None)


def _more_memory(checkup: Checkup, limit: int) -> str:
    fix = checkup.pct("set", "--memory", str(max(32768, 2 * (limit >> 20))))
    return fix or "raise the memory limit of this user or machine"
