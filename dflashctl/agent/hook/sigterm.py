"""Report a SIGTERM that the job handles itself, since its exit code need not show one."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
from types import SimpleNamespace

from .outbox import outbox
from .patching import watch, wrapper_code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_set_handler, _get_handler = _signal.signal, _signal.getsignal


def install() -> None:
    """Wrap each handler for SIGTERM. The job is only ever shown its own."""
    _signal.signal = _set_watched_handler
    _signal.getsignal = lambda number: _unwrapped(_get_handler(number))


def _set_watched_handler(number: int, handler: Any) -> Any:
    if number == _signal.SIGTERM and callable(handler):
        holder = SimpleNamespace(handler=handler)
        watch(holder, "handler", before=_report)
        handler = holder.handler
    previous = _set_handler(number, handler)
    # The job starts with SIGHUP blocked. torchrun's handler would only end its workers early.
    is_torchruns = str(getattr(handler, "__module__", "")).startswith("torch.")
    if number == _signal.SIGHUP and callable(handler) and not is_torchruns:
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [number])
    return _unwrapped(previous)


def _unwrapped(handler: Any) -> Any:
    return handler.__wrapped__ if getattr(handler, "__code__", None) is wrapper_code() else handler


def _report(*_: object) -> None:
    if not _is_under_timeout():  # a time limit in the command is the user's own wish
        outbox.sigterm()


def _is_under_timeout() -> bool:
    pid = os.getppid()
    while pid > 1:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b") ")
        if head.endswith(b" (timeout"):
            return True
        fields = tail.split()
        pid = 0 if int(fields[3]) == pid else int(fields[1])  # up to the leader of the session
    return False
