"""Stop a run, and wait until its processes and their GPU memory are gone."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .context import Context
from .errors import HostError, UsageError
from .messages import HELD_MIB, Gpu, Place, StopRequest, StopResult
from .nvidia import device_number, open_devices, read_cards
from .processes import Process, all_processes
from .runs import Run, history, latest_run, live_runs
from .status import Judge
from .termination import terminate
from .text import some

# Tells a supervisor that its job is about to be stopped by someone else.
STOP_NOTICE = signal.SIGUSR1

_SUPERVISOR_PATIENCE = 10.0
_DRAIN_PATIENCE = 5.0  # without a fall
_LONGEST_DRAIN = 50.0


def stop(context: Context, request: StopRequest) -> StopResult:
    tag, session = request["tag"], request["session"]
    if tag:
        latest_run(context.workspace, tag)  # a mistyped tag must not read as "already stopped"
    sessions = sorted({run.session for run in history(context.workspace)}) if session else []
    if sessions and session not in sessions:
        raise UsageError(f"no run has used the session {session}", f"these have: {some(sessions)}")

    def named(run: Run) -> bool:
        return tag in (None, run.tag) and session in (None, run.session)

    live = list(filter(named, live_runs(context.workspace)))
    if len(live) > 1:
        runs = some([f"{run.tag} (session {run.session})" for run in live], 10)
        raise UsageError(f"several runs are live: {runs}", "pick one with --tag or --session")
    if live:
        stop_run(context, live[0], request["timeout"])
    run = live[0] if live else next(filter(named, history(context.workspace)), None)
    return {"status": Judge(run).status() if run else None, "stopped": bool(live)}


def stop_run(context: Context, run: Run, timeout: float) -> None:
    """It takes no lock, so `stop --now` can cut short another command's wait for a checkpoint."""
    context.notice(f"stopping {run.tag} in session {run.session}")
    supervisor = run.supervisor()
    if supervisor:
        supervisor.signal(STOP_NOTICE)
    with gpu_memory_released(context, run.job(all_processes())):
        terminate(run.job, timeout, context.notice)
        if supervisor:
            _see_off(supervisor, run, context)
    if not run.outcome():
        with suppress(OSError):  # a full disk must not keep a run from being stopped
            run.save_outcome(
                {
                    "state": "stopped",
                    "exit_code": None,
                    "ended": time.time(),
                    "interrupted_by": None,
                }
            )


def _see_off(supervisor: Process, run: Run, context: Context) -> None:
    supervisor.signal(signal.SIGCONT)
    deadline = time.monotonic() + _SUPERVISOR_PATIENCE
    while supervisor.alive() and time.monotonic() < deadline:
        time.sleep(0.02)
    terminate(lambda processes: run.job(processes) | {supervisor}, 0, context.notice)


@contextmanager
def gpu_memory_released(context: Context, leaving: set[Process]) -> Iterator[None]:
    """Afterwards, wait for the memory of the cards that these processes held."""
    devices = {device for process in leaving for device in open_devices(process)}
    yield
    if devices:
        wait_for_gpu_memory(
            context.place, lambda card: device_number(card) in devices, context.notice
        )


def wait_for_gpu_memory(
    place: Place,
    ours: Callable[[Gpu], bool],
    notice: Callable[[str], None],
    cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """Until the cards are empty, or stop emptying.

    In a container nvidia-smi cannot say whose the memory is, so what stays is taken as another's.
    """
    began = last_fall = time.monotonic()
    lowest = None
    while not cancelled():
        try:
            cards = list(filter(ours, read_cards(place)))
        except HostError as error:
            notice(f"cannot tell whether the GPU memory is free: {error.message}")
            return
        held = {c["index"]: used for c in cards if (used := c["memory_used_mib"] or 0) >= HELD_MIB}
        if not held:
            return
        now, amounts = time.monotonic(), ", ".join(f"{m} MiB on GPU {i}" for i, m in held.items())
        if lowest is None:
            notice(f"waiting for GPU memory to be released: {amounts}")
        if lowest is None or sum(held.values()) < lowest:
            lowest, last_fall = sum(held.values()), now
        if now - last_fall > _DRAIN_PATIENCE or now - began > _LONGEST_DRAIN:
            notice(f"something else holds {amounts}: see `dflashctl gpus`")
            return
        time.sleep(0.2)
