"""The hook's life in one process: its start, its one thread, forks, and the exit."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
import threading
from _thread import start_new_thread
from time import monotonic, sleep

from . import deaths, sigterm
from .activity import Sampler
from .connection import SOCKET_VARIABLE, Connection
from .imports import FrameworkFinder
from .outbox import INTERVAL, outbox
from .patching import safely
from .stacks import StackRequests

# The pid of the job's outermost Python, from which the others learn that they are nested.
_OUTERMOST_VARIABLE = "DFLASHCTL_PYTHON_PID"
_LINGER_SECONDS = 3.0  # by then, threads that were only finishing have done so

_socket_name = os.environ.get(SOCKET_VARIABLE, "")
_requests: StackRequests | None = None


def install() -> None:
    global _requests
    _requests = StackRequests()
    if _socket_name:
        pid = str(os.getpid())
        nested = os.environ.setdefault(_OUTERMOST_VARIABLE, pid) != pid
        outbox.reset(Connection(_socket_name, nested))
        outbox.connection.open()
    if not outbox.connection.gone:
        sys.meta_path.insert(0, FrameworkFinder())
        sigterm.install()
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(safely, _before_exit)
    # This list runs before Python waits for other threads, and in multiprocessing's children too.
    if hasattr(threading, "_register_atexit"):
        threading._register_atexit(safely, _before_exit)
    _start_thread(Sampler())
    deaths.install()


def _before_exit() -> None:
    deaths.report_main_thread()
    outbox.flush(INTERVAL)


def _after_fork() -> None:
    caller = sys._getframe().f_back
    safely(_restart, caller.f_globals.get("__name__", "") if caller else "")


def _restart(forking_module: str) -> None:
    global _requests
    name = "" if outbox.connection.gone else _socket_name
    outbox.connection.close()
    outbox.reset(Connection(name, nested=True))
    inherited, _requests = _requests, None
    if forking_module.startswith("multiprocessing."):
        if inherited:
            inherited.close()
        _requests = StackRequests()
        _start_thread()
    else:  # most other forks exec at once
        outbox.on_first_fact = _start_thread


def _start_thread(sampler: Sampler | None = None) -> None:
    # The new thread inherits the mask, so the job's signals never go to it.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, range(1, 32))
    try:
        start_new_thread(_hook_thread, (_requests, sampler))
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _hook_thread(requests: StackRequests | None, sampler: Sampler | None) -> None:
    """Send facts and answer requests. The agent knows this thread by this function's name."""
    report_at = None
    while True:
        if requests:
            safely(requests.answer, INTERVAL)
        else:
            sleep(INTERVAL)
        if sampler:
            safely(sampler.sample)
        safely(outbox.flush)
        if report_at is None and safely(deaths.is_lingering):
            report_at = monotonic() + _LINGER_SECONDS
        if report_at is not None and monotonic() > report_at:
            report_at = float("inf")
            safely(deaths.report_lingering)
