"""Fork a helper of the supervisor that is no part of the run."""

from __future__ import annotations

import os
from collections.abc import Callable


def fork_detached(serve: Callable[[], None], *kept: int) -> None:
    """Run `serve` in an orphaned process, which has only the `kept` descriptors, as 0 and up.

    Call this before the supervisor becomes a subreaper, or the orphan becomes its child.
    """
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            nowhere = os.open(os.devnull, os.O_RDWR)
            for number, descriptor in zip(range(3), (*kept, nowhere, nowhere)):
                os.dup2(descriptor, number)
            os.closerange(3, 256)
            serve()
    finally:
        os._exit(0)
