"""Handling SIGTERM and SIGINT: exit at once, unless there are training steps to save."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_deferring = _together = False
_received: int | None = None


class Stopped(Exception):
    """A signal asked the run to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


def install() -> None:
    signal.signal(signal.SIGTERM, _handle)
    signal.signal(signal.SIGINT, _handle)


def _handle(number: int, _frame: FrameType | None) -> None:
    global _received
    if _deferring:
        _received = number
        return
    # Every file is either renamed into place or repaired by the next run, so exiting here loses
    # nothing. Raising is worse: imports and downloads swallow exceptions or abort on them.
    stop = Stopped(number)
    try:
        os.write(2, f"{stop}; nothing needed saving\n".encode())
    finally:
        os._exit(stop.exit_code)


@contextmanager
def deferred(*, together: bool = False) -> Iterator[None]:
    """Within this block a signal is only recorded, and `check` raises it at a safe point.

    Ranks must stop `together`: then `check` does nothing, and they compare `received()`.
    """
    global _deferring, _together, _received
    _deferring, _together, failing = True, together, True
    try:
        yield
        failing = False
    finally:
        # torchrun signals a node's ranks when the first one ends, and that must not cut off the
        # error message of another rank that is also failing.
        _deferring, _received = together and failing, None


def received() -> int | None:
    return _received


def check() -> None:
    if _received is not None and not _together:
        raise Stopped(_received)
