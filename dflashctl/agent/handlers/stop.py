"""Stop a run, and wait until its processes and their GPU memory are gone."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ..common.errors import HostError, NotFound, UsageError
from ..common.messages import HELD_MIB, Gpu, Place, StopRequest, StopResult
from ..common.text import some
from ..store.context import Context
from ..store.queue import QueuedLaunch, entries, launch_of, meant, part_in
from ..store.runs import Run, history, live_runs
from ..store.workspace import Workspace
from ..system.locks import shared
from ..system.nvidia import device_number, open_devices, read_gpus
from ..system.processes import Process, all_processes
from ..system.terminate import terminate
from .status import status_of

# Tells a supervisor that its job is about to be stopped by someone else, and a queued launch that
# it is cancelled.
STOP_SIGNAL = signal.SIGUSR1

_SUPERVISOR_TIMEOUT = 10.0
_DRAIN_TIMEOUT = 5.0  # without a fall
_MAX_DRAIN_SECONDS = 50.0


def stop(context: Context, request: StopRequest) -> StopResult:
    workspace, tag, session = context.workspace, request["tag"], request["session"]
    _check_names(workspace, tag, session)
    if launch := request["launch"]:
        part_in(workspace, launch)

    def named(one: Run | QueuedLaunch) -> bool:
        if launch:
            return launch_of(one) == launch
        return one.belongs(tag, context.place["group"]) and session in (None, one.session)

    def live() -> list[Run]:
        return [] if request["queued"] else list(filter(named, live_runs(workspace)))

    waiting = [entry for entry in entries(workspace) if named(entry) and entry.waiting()]
    if not (tag or session or request["queued"]):
        _require_one([*live(), *waiting])
    if request["check_only"]:
        return {"status": None, "stopped": False, "cancelled": []}
    # The queue first, or its next launch would take the place of the run that is stopped.
    _cancel(context, waiting)
    if runs := live():
        _require_one(runs)
        stop_run(context, runs[0], request["timeout"])
    unstarted = [entry for entry in waiting if isinstance(entry.refreshed(), QueuedLaunch)]
    latest = next(filter(named, history(workspace)), None)
    shown = runs[0] if runs else unstarted[0] if unstarted else latest
    return {
        "status": status_of(shown) if shown else None,
        "stopped": bool(runs or unstarted),
        "cancelled": [entry.tag for entry in unstarted],
    }


def _check_names(workspace: Workspace, tag: str | None, session: str | None) -> None:
    """A mistyped name must not read as "already stopped"."""
    if tag:
        meant(workspace, tag, None)
    if session:
        sessions = {run.session for run in history(workspace)}
        sessions |= {entry.session for entry in entries(workspace)}
        if sessions and session not in sessions:
            raise NotFound(
                f"no run has used the session {session}", f"these have: {some(sorted(sessions))}"
            )


def _require_one(live: Sequence[Run | QueuedLaunch]) -> None:
    if len(live) > 1:
        queued = [one for one in live if isinstance(one, QueuedLaunch)]
        names = [
            f"{one.tag} ({'queued in ' * (one in queued)}session {one.session})" for one in live
        ]
        hint = "pick one with --tag or --session"
        if queued:
            hint = "--tag stops one, --session a run and its queue, and --queued just the queue"
        raise UsageError(f"several runs are live: {some(names, 10)}", hint)


def _cancel(context: Context, waiting: list[QueuedLaunch]) -> None:
    """The last first, so that none takes the turn of one that has just gone."""
    for entry in reversed(waiting):
        if waiter := entry.waiting():
            context.notice(f"cancelling the queued launch of {entry.tag}")
            waiter.signal(STOP_SIGNAL)
            waiter.signal(signal.SIGCONT)
            while waiter.alive():  # at once, unless it has begun to launch
                time.sleep(0.02)


def stop_run(context: Context, run: Run, timeout: float) -> None:
    """Its lock is shared, so `stop --now` can cut short another command's wait for a checkpoint."""
    context.notice(f"stopping {run.tag} in session {run.session}")
    supervisor = run.supervisor()
    with shared(run.folder), gpu_memory_released(context, run.job(all_processes())):
        if supervisor:
            supervisor.signal(STOP_SIGNAL)
        terminate(run.job, timeout, context.notice)
        if supervisor:
            _await_supervisor(supervisor, run, context)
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


def _await_supervisor(supervisor: Process, run: Run, context: Context) -> None:
    supervisor.signal(signal.SIGCONT)
    deadline = time.monotonic() + _SUPERVISOR_TIMEOUT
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
            context.place, lambda gpu: device_number(gpu) in devices, context.notice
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
