"""Work on a thread that does not keep the command alive after Ctrl-C.

The kernel may hand SIGINT to any thread. Python then raises KeyboardInterrupt only when the main
thread next runs, so the main thread must never wait for another one without a timeout.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_WAKE_SECONDS = 0.1


class Background(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def result(self) -> T:
        """Wait for the work, and return its result or raise its exception."""
        while self._thread.is_alive():
            self._thread.join(_WAKE_SECONDS)
        if self._error:
            raise self._error
        return self._result

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._result = work()
        except BaseException as error:  # noqa: BLE001 - `result` raises it
            self._error = error


def next_item(items: "queue.Queue[T]") -> T:
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=_WAKE_SECONDS)
