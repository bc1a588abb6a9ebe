"""Report every thread's stack when the agent asks. agent/health/stacks.py is the other end."""

from __future__ import annotations

import faulthandler
import gc
import os
import sys
import threading
from select import POLLIN, poll
from time import sleep

from . import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

REPORT_NAME = "dflashctl-stacks"
# faulthandler dumps on this signal, for when another thread never releases the GIL.
DUMP_SIGNAL = 61
_MAX_FRAMES = 100


class StackRequests:
    """A pipe for requests and a file for reports. The agent finds both under /proc."""

    def __init__(self) -> None:
        self._questions, self._asker = os.pipe()
        if hasattr(os, "memfd_create"):
            self._report = os.memfd_create(REPORT_NAME)
        else:
            import tempfile

            self._report, name = tempfile.mkstemp(prefix=REPORT_NAME)
            os.unlink(name)
        self._all = (self._questions, self._asker, self._report)
        for descriptor in self._all:
            descriptors.claim(descriptor)
        os.write(self._report, f"{os.getpid()} {self._asker}\n".encode())
        faulthandler.register(DUMP_SIGNAL, self._report, all_threads=True)
        self._waiting = poll()
        self._waiting.register(self._questions, POLLIN)

    def answer(self, seconds: float) -> None:
        """Wait this long for a request, and answer it."""
        if not self._intact():
            sleep(seconds)
        elif self._waiting.poll(seconds * 1000) and self._intact():
            os.read(self._questions, 4096)
            os.write(self._report, (ascii(_stacks()) + "\n").encode())

    def close(self) -> None:
        for descriptor in self._all:
            descriptors.close(descriptor)

    def _intact(self) -> bool:
        return all(map(descriptors.is_ours, self._all))


def current_frames() -> dict[int, FrameType]:
    """Return each other thread's innermost frame."""
    # These versions can deadlock if a collection starts inside the call (CPython's gh-106883).
    pause = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pause:
            gc.enable()
    frames.pop(threading.get_ident(), None)
    return frames


def _stacks() -> list[object]:
    known = {thread.ident: thread for thread in threading.enumerate()}
    stacks: list[object] = []
    for ident, innermost in current_frames().items():
        frames: list[object] = []
        frame: FrameType | None = innermost
        while frame and len(frames) < _MAX_FRAMES:
            if frame.f_globals.get("__package__") != __package__:  # not one of our wrappers
                frames.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        thread = known.get(ident)
        name = thread.name if thread else hex(ident)
        stacks.append((name, getattr(thread, "native_id", None), frames))
    return stacks
