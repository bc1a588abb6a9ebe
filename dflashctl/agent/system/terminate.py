"""End processes: SIGTERM, time for a checkpoint, SIGKILL, and a wait until they are gone."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from ..common.errors import HostError
from ..common.text import count, duration, some
from .processes import Process, all_processes, with_descendants
from .terminate_order import signal_next_group

# Picks a job's processes out of all that exist now.
Finder = Callable[[list[Process]], set[Process]]

_POLL = 0.05
_NOTICE_AFTER = 1.0
_KILL_TIMEOUT = 60.0
# A longer turn of the wait means that the host was frozen, which gave the job no time to save.
_LONGEST_TURN = 1.0


def terminate(
    find: Finder, timeout: float, notice: Callable[[str], None], signalled: bool = False
) -> None:
    """End what `find` finds. `signalled` means that all of it has had SIGTERM from elsewhere."""

    def survivors(known: set[Process]) -> set[Process]:
        # A process that was seen once stays in the set, even if it loses its parent.
        processes = all_processes()
        return with_descendants(known | find(processes), processes)

    waited, looked = 0.0, time.monotonic()
    left = survivors(set())
    asked = left if signalled else set()
    announced = False
    while left and waited < timeout:
        # What a job starts while it saves, such as an upload, is left alone until the job is gone.
        if not left & asked:
            asked = signal_next_group(left)
        if not announced and waited > _NOTICE_AFTER:
            announced = True
            notice(
                f"waiting up to {duration(timeout)} for {_labels(left & asked)} to save and exit"
            )
        time.sleep(_POLL)
        left = survivors(left)
        now = time.monotonic()
        waited, looked = waited + min(now - looked, _LONGEST_TURN), now

    if left and timeout:
        notice(f"killing {_labels(left)}: still alive {duration(timeout)} after SIGTERM")
    deadline = time.monotonic() + _KILL_TIMEOUT
    while left:
        if time.monotonic() > deadline:
            raise HostError(
                f"{count(len(left), 'process')} survived SIGKILL: "
                + some([f"{process.label()} (pid {process.pid})" for process in left]),
                "it belongs to another user, or is stuck in a driver: see `dmesg` "
                "(for a container: on the Proxmox host)",
            )
        for process in left:
            process.signal(signal.SIGKILL)
        time.sleep(_POLL)
        left = survivors(left)


def _labels(processes: set[Process]) -> str:
    return some(sorted({process.label() for process in processes}), 3) or "the job"
