"""Decide which GPUs are free, and who has the others."""

from __future__ import annotations

import os
import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..common.errors import DriverError, UsageError
from ..common.messages import HELD_MIB, Gpu, Place
from ..common.text import count
from ..health.gpus import visible_gpus
from ..store.claims import claimant
from ..store.context import Context
from ..store.runs import Run
from ..system.nvidia import read_gpus
from ..system.processes import Process

# Where nvidia-smi is not asked, the claims on this many GPUs are looked at.
MAX_POLLED = 16


class Taken(NamedTuple):
    """Why a GPU is not free."""

    by: str  # such as "the run of lr-3e-4"
    process: Process | None  # it stays taken at least as long as this process lives


def usable_gpus(place: Place, env: Mapping[str, str]) -> list[Gpu]:
    """Return the working GPUs that a job's CUDA_VISIBLE_DEVICES, if it has one, allows."""
    gpus = visible_gpus(read_gpus(place, processes=False), env.get("CUDA_VISIBLE_DEVICES"))
    return [gpu for gpu in gpus if not gpu["fault"]]


def require_enough_gpus(place: Place, env: Mapping[str, str], needed: int) -> None:
    """Refuse a request that would wait for ever."""
    if (have := len(usable_gpus(place, env))) < needed:
        limited = " that CUDA_VISIBLE_DEVICES allows" if "CUDA_VISIBLE_DEVICES" in env else ""
        raise UsageError(
            f"--need-gpus is {needed}, and the host has {count(have, 'working GPU')}{limited}",
            "`dflashctl gpus` lists them",
        )


def warn_of_shared_gpus(
    context: Context, wanted: list[int] | None, staying: Sequence[Run], leaving: Sequence[Run]
) -> None:
    """Warn a launch that chose its own GPUs, or none, of the live runs that have them."""
    asked = range(MAX_POLLED) if wanted is None else wanted
    held = {index: taken.by for index in asked if (taken := given_to(index, staying, leaving))}
    if held and wanted is None:
        present: list[int] = []
        with suppress(DriverError):
            present = [gpu["index"] for gpu in usable_gpus(context.place, {})]
        held = {index: by for index, by in held.items() if index in present}
    for by in dict.fromkeys(held.values()):
        shared = [str(index) for index in held if held[index] == by]
        context.notice(
            f"warning: GPU {','.join(shared)} is also given to {by} "
            "(--need-gpus waits for free ones)"
        )


def taken_gpus(
    gpus: Sequence[Gpu], staying: Sequence[Run], leaving: Sequence[Run] = ()
) -> dict[int, Taken]:
    """Return the GPUs that are not free, by index. Those of `leaving` count as free."""
    taken = {}
    for gpu in gpus:
        index, used = gpu["index"], gpu["memory_used_mib"] or 0
        if holder := given_to(index, staying, leaving):
            taken[index] = holder
        elif used > HELD_MIB and not any(_has(run, index) for run in leaving):
            taken[index] = Taken("a process that dflashctl did not start", None)
    return taken


def given_to(
    index: int, staying: Sequence[Run], leaving: Sequence[Run] = (), picked: bool = False
) -> Taken | None:
    """Return the live run that has this GPU, of any workspace or user.

    With `picked`, only a run that got it through --need-gpus counts.
    """
    for run in staying:
        if _has(run, index) and (not picked or run.spec.get("need_gpus")) and run.active():
            named = ", which named no GPUs" if run.gpu_ids is None else ""
            return Taken(f"the run of {run.tag}{named}", run.supervisor())
    pid = claimant(index, picked)
    if pid is None or any(pid == run.record["supervisor"]["pid"] for run in leaving):
        return None
    return Taken(f"a run of {user_of(pid)}", Process.find(pid))


def _has(run: Run, index: int) -> bool:
    return run.gpu_ids is None or index in run.gpu_ids


def user_of(pid: int) -> str:
    with suppress(OSError, KeyError):
        return f"the user {pwd.getpwuid(os.stat(f'/proc/{pid}').st_uid).pw_name} (pid {pid})"
    return "another user"
