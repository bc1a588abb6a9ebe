"""Hold back Ctrl-C during a step that must not end with only some members changed."""

import signal
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from dflashctl.agent.common.errors import HostError
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import Answer, each

T = TypeVar("T")


class HeldCtrlC:
    """A block at whose end a Ctrl-C takes effect, unless the block raises an error of its own."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._presses = 0
        self._before = signal.getsignal(signal.SIGINT)
        # Only the main thread is interrupted, and only by a handler in Python.
        self._holds = (
            callable(self._before) and threading.current_thread() is threading.main_thread()
        )

    def __enter__(self) -> "HeldCtrlC":
        if self._holds:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._holds:
            signal.signal(signal.SIGINT, self._before)
        if self._presses and not error:
            signal.raise_signal(signal.SIGINT)

    def each(self, hosts: Sequence[Host], work: Callable[[Host], T]) -> list[Answer[T]]:
        """Run `work` on all hosts, and again where Ctrl-C, which also reaches ssh, cut it off."""
        answers: dict[Host, Answer[T]] = {}
        pending, seen = list(hosts), 0
        while pending:
            answers.update(zip(pending, each(pending, work), strict=True))
            cut_off = [host for host in pending if isinstance(answers[host].error, HostError)]
            presses = self._presses
            pending, seen = cut_off if presses > seen else [], presses
        return list(answers.values())

    def _note(self, *_: object) -> None:
        self._presses += 1
        if self._presses == 1:
            self._notice("the members have begun to change, so this step finishes on all of them")
