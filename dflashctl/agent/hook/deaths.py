"""Report the exceptions that end a thread or the process."""

from __future__ import annotations

import sys
import threading

from .connection import LEFT_OUT, MAX_PACKET_BYTES, encode
from .outbox import outbox
from .patching import safely, watch
from .stacks import current_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MAX_NAME = 200
_pythons_own = getattr(threading, "excepthook", None)
_main_reported = False


def install() -> None:
    watch(sys, "excepthook", before=lambda *_: report_main_thread())
    if _pythons_own is None:  # Python 3.7 calls this only to print a thread's death
        watch(threading, "_format_exc", before=lambda: _report_thread(threading.current_thread()))
        return
    threading.excepthook = _print_death
    # Each thread gets a function from this that calls `threading.excepthook`, whoever has set that.
    make = vars(threading)["_make_invoke_excepthook"]

    def make_reporting() -> Callable[[threading.Thread], None]:
        invoke = make()

        def report_and_invoke(thread: threading.Thread) -> None:
            safely(_report_thread, thread)
            invoke(thread)

        return report_and_invoke

    vars(threading)["_make_invoke_excepthook"] = make_reporting


def report_main_thread() -> None:
    """Report the exception that ended the program, if one did.

    This is called again at exit, for a job whose own `sys.excepthook` does not call ours.
    """
    global _main_reported
    error = _main_error()
    if error and not _main_reported:
        _main_reported = True
        _report(None, error)


def report_lingering() -> None:
    """Report that other threads keep the process alive, though its main thread has died."""
    error = _main_error()
    if error:
        _report("MainThread", error)
        _print_traceback("MainThread", error)


def is_lingering() -> bool:
    """Whether the main thread has raised, and Python now waits for other threads to end."""
    if not _main_error():
        return False
    frame = current_frames().get(threading.main_thread().ident or 0)
    names = set()
    while frame:
        names.add(frame.f_code.co_name)
        frame = frame.f_back
    return bool(names & {"_shutdown", "_exit_function"})


def _main_error() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    if trace is None:
        return error if isinstance(error, SyntaxError) else None
    # pytest and debuggers set `last_value` too, to exceptions that they have caught.
    frame = trace.tb_frame
    outermost = not frame.f_back and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if outermost else None


def _report_thread(thread: threading.Thread) -> None:
    error = sys.exc_info()[1]
    if error is not None:
        _report(thread.name[:_MAX_NAME], error)


def _report(thread: str | None, error: BaseException) -> None:
    if isinstance(error, (SystemExit, KeyboardInterrupt)) or outbox.connection.gone:
        return
    try:
        text = _format(error)
    except OSError:  # no descriptor is left for the import
        text = f"Traceback (most recent call last):\n{type(error).__name__}: {error}\n"
    while len(encode(text)) > MAX_PACKET_BYTES // 2:
        kept = min(len(text) // 3, MAX_PACKET_BYTES // 5)
        text = text[:kept] + LEFT_OUT + text[-kept:]
    outbox.death(thread, text)


def _print_death(death: threading.ExceptHookArgs) -> None:
    """Print in one piece, so that threads which die together keep their own causes."""
    if not issubclass(death.exc_type, SystemExit):
        name = death.thread.name if death.thread else str(threading.get_ident())
        try:
            _print_traceback(name, death.exc_value or death.exc_type())
        except Exception:  # noqa: BLE001 - such as an import, with no descriptor left
            _pythons_own(death)  # type: ignore[misc]


def _print_traceback(thread: str, error: BaseException) -> None:
    text = _format(error)
    if sys.stderr is not None:
        sys.stderr.write(f"Exception in thread {thread}:\n{text}")
        sys.stderr.flush()


def _format(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))
