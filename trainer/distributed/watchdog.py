"""Ending a hung process with a dump of its stacks. A rank does so before its peers time out."""

import faulthandler
import os
import sys
import threading
import traceback

from trainer.utils import log

# A hang that holds the GIL stops the timer too. faulthandler needs no GIL, and fires a bit later.
_FAULTHANDLER_FACTOR = 1.1
_STDERR = 2
_RANK_HUNG = (
    "this rank hung: it has not synchronized with the others for {seconds:g} s\n"
    "  the stacks above show where; if it was only slow, raise {flag}"
)


class Watchdog:
    def __init__(self, error: str = _RANK_HUNG) -> None:
        """`error` may have the fields `seconds` and `flag`."""
        self._error = error
        self._timer: threading.Timer | None = None

    def arm(self, seconds: float, flag: str = "") -> None:
        """End the process unless `disarm` is called within `seconds`. The error names `flag`."""
        self.disarm()
        error = self._error.format(seconds=seconds, flag=flag)
        self._timer = threading.Timer(seconds, _exit_with_stacks, (error,))
        self._timer.daemon = True
        self._timer.start()
        faulthandler.dump_traceback_later(seconds * _FAULTHANDLER_FACTOR, exit=True, file=_STDERR)

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            faulthandler.cancel_dump_traceback_later()


def _exit_with_stacks(error: str) -> None:
    try:
        frames = sys._current_frames()
        stacks = [
            f"Stack of thread {thread.name}:\n" + "".join(traceback.format_stack(frame))
            for thread in threading.enumerate()
            if thread is not threading.current_thread() and (frame := frames.get(thread.ident or 0))
        ]
        log.failure("".join(stacks) + f"error: {error}")
    finally:
        os._exit(1)
