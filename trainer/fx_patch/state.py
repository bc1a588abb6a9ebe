"""The thread-local tracing state, and a helper that recognises torch's internals."""

import threading
from typing import Any

from torch.fx import _symbolic_trace

_fx: Any = _symbolic_trace
_lock = threading.RLock()


class _ThreadState(threading.local):
    tracing = False
    compiling = False
    patcher: Any = None


_fx_thread = _ThreadState()


def names_in(function: Any) -> set[str]:
    """The globals and attributes that a function's code mentions."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return set(getattr(getattr(function, "__code__", None), "co_names", ()))
