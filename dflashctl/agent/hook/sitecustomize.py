"""The hook: each Python of a job loads this as `sitecustomize`, unless `python_hook` is false.

It writes a dying thread's traceback in one piece, so that threads which die together keep their own
causes. It also keeps one sleeping thread, which reports every thread's stack when asked, and
reports a main thread that has died while other threads keep the process alive.

The job's Python may be older than the agent's, and nothing here may break it.
"""

import _thread
import os
import select
import signal
import sys
import threading
from contextlib import suppress

REPORT_NAME = "dflashctl-stacks"
# faulthandler dumps on this signal, for when another thread never releases the GIL.
DUMP_SIGNAL = 61
_MAX_FRAMES = 100
_POLL_MILLISECONDS = 3000

_descriptors = {}  # type: dict[int, int]
_pythons_own = getattr(threading, "excepthook", None)


def _install() -> None:
    if hasattr(threading, "excepthook"):
        threading.excepthook = _print_death
    _listen()
    os.register_at_fork(after_in_child=_after_fork)


def _print_death(death: "threading.ExceptHookArgs") -> None:
    if not issubclass(death.exc_type, SystemExit):
        name = death.thread.name if death.thread else str(threading.get_ident())
        try:
            _print_traceback(name, death.exc_value or death.exc_type())
        except Exception:  # noqa: BLE001 - such as an import, with no descriptor left
            _pythons_own(death)  # type: ignore[misc]


def _print_traceback(thread: str, error: BaseException) -> None:
    import traceback

    lines = traceback.format_exception(type(error), error, error.__traceback__)
    if sys.stderr is not None:
        sys.stderr.write(f"Exception in thread {thread}:\n{''.join(lines)}")
        sys.stderr.flush()


def _listen() -> None:
    """Open a pipe for requests and a file for reports. The agent finds both under /proc."""
    import faulthandler

    questions, asker = os.pipe()
    if hasattr(os, "memfd_create"):
        report = os.memfd_create(REPORT_NAME)
    else:
        import tempfile

        report, name = tempfile.mkstemp(prefix=REPORT_NAME)
        os.unlink(name)
    _descriptors.update((number, os.fstat(number).st_ino) for number in (questions, asker, report))
    os.write(report, f"{os.getpid()} {asker}\n".encode())
    faulthandler.register(DUMP_SIGNAL, report, all_threads=True)
    # The new thread inherits the mask, so the job's signals never go to it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    try:
        _thread.start_new_thread(_answer, (questions, report))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork() -> None:
    # Only multiprocessing's forks need the hook. Others exec, or close every descriptor.
    with suppress(Exception):
        if sys._getframe(1).f_globals["__name__"].startswith("multiprocessing."):
            for number in filter(_is_ours, list(_descriptors)):
                os.close(number)
            _descriptors.clear()
            _listen()


def _is_ours(descriptor: int) -> bool:
    """Whether the descriptor is still ours. The job may have closed it and reused the number."""
    try:
        return os.fstat(descriptor).st_ino == _descriptors.get(descriptor)
    except OSError:
        return False


def _answer(questions: int, report: int) -> None:
    with suppress(Exception):
        waiting, looks = select.poll(), 0
        waiting.register(questions, select.POLLIN)
        while _is_ours(questions):
            if waiting.poll(_POLL_MILLISECONDS):
                if not (_is_ours(questions) and os.read(questions, 4096) and _is_ours(report)):
                    return
                os.write(report, (ascii(_stacks()) + "\n").encode())
            elif _main_thread_died():
                looks += 1
                if looks == 2:  # by now, threads that were only finishing have done so
                    _print_traceback("MainThread", sys.last_value or Exception())


def _main_thread_died() -> bool:
    """Whether the main thread has raised, and Python now waits for other threads to end."""
    if getattr(sys, "last_value", None) is None:
        return False
    main = threading.main_thread()
    frame = sys._current_frames().get(main.ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name in ("_shutdown", "_exit_function"))


def _stacks() -> "list[object]":
    known = {thread.ident: thread for thread in threading.enumerate()}
    stacks = []  # type: list[object]
    for ident, innermost in sys._current_frames().items():
        frames, frame = [], innermost  # type: ignore[var-annotated]
        while frame and len(frames) < _MAX_FRAMES:
            frames.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back  # type: ignore[assignment]
        if ident != threading.get_ident():
            thread = known.get(ident)
            name = thread.name if thread else hex(ident)
            stacks.append((name, getattr(thread, "native_id", None), frames))
    return stacks


def _step_aside() -> None:
    """Restore sys.path, and load the `sitecustomize` that this one hides."""
    folder, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    with suppress(Exception):
        _install()
    _step_aside()
