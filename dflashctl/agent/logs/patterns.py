"""Guard against users' regular expressions that the host cannot compile or never finishes."""

from __future__ import annotations

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..common.errors import UsageError

_SECONDS = 10


class PatternTimeout(UsageError):
    pass


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(
            f"the host's Python cannot read the pattern {pattern!r}: {error}", "use a simpler one"
        ) from None


@contextmanager
def time_limit() -> Iterator[None]:
    """Raise PatternTimeout if the code inside takes too long, as endless backtracking does."""

    def refuse(*_: object) -> None:
        raise PatternTimeout(
            f"a pattern took over {_SECONDS} s on one piece of the log",
            "remove nested repeats such as (a+)+ from it",
        )

    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return
    signal.signal(signal.SIGVTALRM, refuse)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
