"""Give a job the limits, umask, priority and signals of its launch, and not of tmux."""

from __future__ import annotations

import math
import os
import re
import resource
import signal
from contextlib import suppress

from ..common.files import read_text

# Some programs close every possible descriptor, which takes minutes under a limit of 2**30.
_MAX_OPEN_FILES = 1 << 20
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
# The limits that end a job which reaches them, and how much of each is enough for any job.
_ENOUGH = {
    resource.RLIMIT_NOFILE: 1 << 16,
    resource.RLIMIT_AS: math.inf,
    resource.RLIMIT_CPU: math.inf,
    resource.RLIMIT_DATA: math.inf,
    resource.RLIMIT_FSIZE: math.inf,
}


def prepare_job() -> None:
    """The `preexec_fn` of a supervised job."""
    prepare_command()
    # At a shutdown, systemd follows SIGTERM with SIGHUP, which would end a job that is saving.
    # It is blocked, since torchrun sets a handler, and its workers would not inherit SIG_IGN.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def prepare_command() -> None:
    """Reset the signals and raise the limit on open files, between fork and exec."""
    _reset_signals()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):  # the hard limit is above the kernel's own
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MAX_OPEN_FILES), hard))


def _reset_signals() -> None:
    """Ignore and block no signal. Both are inherited, as from `nohup` or a systemd unit."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def take_after(pid: int) -> None:
    """Take on a launch's umask, limits, priority and CPUs, in place of the tmux server's."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if umask := re.search(r"^Umask:\s*(\d+)", read_text(f"/proc/{pid}/status"), re.MULTILINE):
        os.umask(int(umask[1], 8))
    for limit in _LIMITS:
        with suppress(OSError, ValueError):
            theirs = resource.prlimit(pid, limit)
            try:
                resource.setrlimit(limit, theirs)
            except ValueError:  # only a privileged process can raise its hard limit
                hard = resource.getrlimit(limit)[1]
                resource.setrlimit(limit, (min(theirs[0], hard, key=_amount), hard))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    with suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(pid))


def is_more_confined(pid: int) -> bool:
    """Whether a process's children are held back in a way that `take_after` may not undo."""
    with suppress(OSError):
        return os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0) or any(
            _amount(resource.prlimit(pid, limit)[1])
            < min(_amount(resource.getrlimit(limit)[1]), enough)
            for limit, enough in _ENOUGH.items()
        )
    return False


def _amount(limit: int) -> float:
    return math.inf if limit == resource.RLIM_INFINITY else limit
