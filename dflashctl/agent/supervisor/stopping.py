"""Stop a run, and wait until its processes and their GPU memory are gone."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ..common.errors import HostError
from ..common.files import write_record
from ..common.messages import HELD_MIB, Gpu, Place
from ..store import unfinished
from ..store.context import Context
from ..store.owners import stopped_by
from ..store.runs import Outcome, Run
from ..system.locks import shared
from ..system.nvidia import device_number, open_devices, read_gpus
from ..system.processes import Process, all_processes
from ..system.terminate import terminate
from .unsaved import why_unsaved

# Tells a supervisor that its job is about to be stopped by someone else, and a queued launch that
# it is cancelled.
STOP_SIGNAL = signal.SIGUSR1
_SUPERVISOR_TIMEOUT = 10.0
_DRAIN_TIMEOUT = 5.0  # give up when the memory in use has not fallen for this long
_MAX_DRAIN_SECONDS = 50.0


def stop_runs(context: Context, runs: Sequence[Run], timeout: float) -> None:
    """Stop these runs at the same time, and name those that could not save."""
    if not runs:
        return
    from concurrent.futures import ThreadPoolExecutor  # no supervisor needs it

    processes = all_processes()
    jobs = {run: run.job(processes) for run in runs}
    ending_now = [run for run in runs if timeout and not run.outcome()]
    with gpu_memory_released(context, set().union(*jobs.values())):  # noqa: SIM117
        with ThreadPoolExecutor(len(runs)) as threads:
            for done in [threads.submit(_stop_run, context, run, timeout) for run in runs]:
                done.result()
    for run in ending_now:
        if reason := why_unsaved(run, jobs[run]):
            context.notice(reason)


def _stop_run(context: Context, run: Run, timeout: float) -> None:
    """Stop a run. The lock is shared, so that `stop --now` can cut a slower stop short."""
    context.notice(f"stopping {run.tag} in session {run.session}")
    supervisor = run.supervisor()
    if not run.outcome() and not stopped_by(run):
        with suppress(OSError):  # a full disk must not keep a run from being stopped
            write_record(run.folder / "stop.json", {"by": context.place.get("owner")})
    unfinished.discard(run.workspace, run.id)  # first, in case the host goes down meanwhile
    with shared(run.folder):
        if supervisor:
            supervisor.signal(STOP_SIGNAL)
        # After a SIGTERM from elsewhere, the job is already saving.
        outcome = run.outcome()
        signalled = bool(supervisor and outcome and outcome["interrupted_by"] == "SIGTERM")
        terminate(run.job, timeout, context.notice, signalled)
        if supervisor:
            _await_supervisor(supervisor, run, context)
    if not run.outcome():
        outcome = Outcome(state="stopped", exit_code=None, ended=time.time(), interrupted_by=None)
        with suppress(OSError):
            run.save_outcome(outcome)


def _await_supervisor(supervisor: Process, run: Run, context: Context) -> None:
    supervisor.signal(signal.SIGCONT)
    deadline = time.monotonic() + _SUPERVISOR_TIMEOUT
    while supervisor.alive() and time.monotonic() < deadline:
        time.sleep(0.02)
    terminate(lambda processes: run.job(processes) | {supervisor}, 0, context.notice)


@contextmanager
def gpu_memory_released(context: Context, leaving: set[Process]) -> Iterator[None]:
    """On exit, wait until the GPUs that these processes held have freed their memory."""
    devices = {device for process in leaving for device in open_devices(process)}
    yield
    if devices:
        wait_for_gpu_memory(
            context.place, lambda gpu: device_number(gpu) in devices, context.notice
        )


def wait_for_gpu_memory(
    place: Place,
    ours: Callable[[Gpu], bool],
    notice: Callable[[str], None],
    cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """Wait until the GPUs are free, or their memory in use stops falling.

    In a container nvidia-smi cannot say who owns memory, so what remains counts as someone else's.
    """
    began = last_fall = time.monotonic()
    lowest = None
    while not cancelled():
        try:
            gpus = list(filter(ours, read_gpus(place)))
        except HostError as error:
            notice(f"cannot tell whether the GPU memory is free: {error.message}")
            return
        held = {c["index"]: used for c in gpus if (used := c["memory_used_mib"] or 0) >= HELD_MIB}
        if not held:
            return
        now, amounts = time.monotonic(), ", ".join(f"{m} MiB on GPU {i}" for i, m in held.items())
        if lowest is None:
            notice(f"waiting for GPU memory to be released: {amounts}")
        if lowest is None or sum(held.values()) < lowest:
            lowest, last_fall = sum(held.values()), now
        if now - last_fall > _DRAIN_TIMEOUT or now - began > _MAX_DRAIN_SECONDS:
            notice(f"something else holds {amounts}: see `dflashctl gpus`")
            return
        time.sleep(0.2)
