"""Threads that fail together, and queues that cannot hang on a thread that is gone."""

import queue
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trainer.utils import log, signals
from trainer.utils.errors import TrainerError

T = TypeVar("T")

# How often a thread that waits on a queue checks whether it should stop.
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 2.0


class _Cancelled(Exception):
    """Unwinds a worker whose group has stopped."""


class ThreadGroup:
    """Worker threads and their owner. All of them must wait only through `put` and `get`."""

    def __init__(self) -> None:
        self._owner = threading.current_thread()
        self._workers: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._failed: list[str] = []

    def start(self, name: str, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._guard, args=(name, work), name=name, daemon=True)
        self._workers.append(thread)
        thread.start()

    def _guard(self, name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except _Cancelled:
            pass
        except BaseException:  # noqa: BLE001 - whatever ends a worker must end the run
            try:
                log.failure(f"Exception in thread {name}:\n{traceback.format_exc().rstrip()}")
            finally:
                self._failed.append(name)
                self._stopping.set()

    def put(self, channel: "queue.Queue[T]", item: T) -> None:
        while True:
            self.check()
            with suppress(queue.Full):
                return channel.put(item, timeout=_POLL_SECONDS)

    def get(self, channel: "queue.Queue[T]") -> T:
        while True:
            self.check()
            with suppress(queue.Empty):
                return channel.get(timeout=_POLL_SECONDS)

    def check(self) -> None:
        """Raises if the calling thread should stop."""
        if threading.current_thread() is not self._owner:
            if self._stopping.is_set():
                raise _Cancelled
        elif self._failed:
            raise TrainerError(
                f"thread {self._failed[0]} failed, with the traceback above",
                "fix that error; the same command resumes",
            )
        else:
            signals.check()

    def stop(self) -> None:
        """Stop the workers. One that is stuck in a kernel is abandoned after a short wait."""
        self._stopping.set()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._workers:
            thread.join(max(0.0, deadline - time.monotonic()))
