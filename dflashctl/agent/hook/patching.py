"""Watch calls to another library's function, without changing what it does."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import threading
from functools import wraps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# An observer returns this when it has read values that the call will pass on to a tracker.
MUTE_TRACKERS = object()


class _ThreadState(threading.local):
    muted = False


this_thread = _ThreadState()
# Older versions of torch set this. It replaces the thread's frame compiler, and returns the last.
switch_compiler: Callable[[object], object] | None = None


def is_traced() -> bool:
    """Whether torch.compile is tracing the caller. Importing torch replaces this function."""
    return False


def watch(
    owner: object,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> None:
    """Replace a function with one that also calls these observers.

    `before` gets the call's arguments, and `after` gets its result and then its arguments.
    """
    original = getattr(owner, name)

    @wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(*args, **kwargs)
        was_muted = this_thread.muted
        try:
            if before and safely(before, *args, **kwargs) is MUTE_TRACKERS:
                this_thread.muted = True
            result = original(*args, **kwargs)
        except BaseException as error:
            # Leave this frame out of the job's traceback. Python 3.10 and older put it back.
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            this_thread.muted = was_muted
        if after:
            safely(after, result, *args, **kwargs)
        return result

    setattr(owner, name, watched)


def safely(__function: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Call a function of the hook's. Its failure costs a fact, and never reaches the job."""
    switch = switch_compiler
    compiler = switch and switch(None)
    try:
        return __function(*args, **kwargs)
    except Exception as error:
        if _comes_from_a_signal_handler(error):
            raise
        return None
    finally:
        if switch:
            switch(compiler)


def _comes_from_a_signal_handler(error: Exception) -> bool:
    """Whether the job's own handler raised this, while the hook happened to be running."""
    handlers = [getattr(_signal.getsignal(number), "__code__", None) for number in range(1, 32)]
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code not in handlers:
        trace = trace.tb_next
    return trace is not None


def wrapper_code() -> CodeType:
    """Return the code that all of `watch`'s wrappers share."""
    constants = watch.__code__.co_consts
    return next(one for one in constants if isinstance(one, type(watch.__code__)))
