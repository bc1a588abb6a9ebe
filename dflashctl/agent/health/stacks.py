"""Get each thread's stack from the hook, py-spy, faulthandler or the kernel, in that order."""

from __future__ import annotations

import ast
import json
import linecache
import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.files import read_text
from ..common.messages import Frame, Place, ProcessStacks, StacksReport, ThreadStack
from ..common.text import redact
from ..hook.stacks import DUMP_SIGNAL, REPORT_NAME
from ..store.runs import Run
from ..system.environment import find_program
from ..system.processes import Process, all_processes, masked_name

_HOOK_TIMEOUT = 3.0
_DUMP_TIMEOUT = 1.0
_SPY_TIMEOUT = 5.0
_MAX_PROCESSES = 128
_MAX_THREADS = 256
_MAX_SOURCE_BYTES = 2_000_000
# The outermost function of the hook's own thread, now and in version 0.2.0.
_HOOK_THREAD = ("_hook_thread", "_answer")
_STATES = {"R": "running", "S": "sleeping", "D": "waiting for a device", "T": "stopped"}
_DUMPED_THREAD = re.compile(r"^(?:Current t|T)hread (0x\w+)(?: \[(.*)\])?.*\n((?:  .*\n)*)", re.M)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def take_stacks(run: Run, place: Place) -> StacksReport:
    linecache.clearcache()  # a relaunch puts new source at the same paths
    processes = sorted(run.job(all_processes()), key=lambda p: (p.started, p.pid))[:_MAX_PROCESSES]
    hooks = {process: hook for process in processes if (hook := _Hook.of(process))}
    found = _collect([hook for hook in hooks.values() if hook.ask()], _HOOK_TIMEOUT)

    spy = find_program("py-spy", place, Path(run.record["python"]).parent)
    deadline = time.monotonic() + _SPY_TIMEOUT
    for process in processes:
        python = process in hooks or process.name.startswith(("python", "pt_"))
        if spy and python and process not in found and (spied := _spy(spy, process, deadline)):
            found[process] = spied

    silent = [hook for process, hook in hooks.items() if process not in found]
    found.update(_collect([hook for hook in silent if hook.dump()], _DUMP_TIMEOUT))
    return {
        "run": run.id,
        "tag": run.tag,
        "taken": time.time(),
        "saved": False,
        "processes": [found.get(process) or _from_the_kernel(process) for process in processes],
    }


class _Hook:
    """A connection to the hook (hook/stacks.py) in one of the job's processes."""

    def __init__(self, process: Process, report: Path, asker: str) -> None:
        self.process, self._report, self._asker = process, report, asker
        self._read = report.stat().st_size

    @classmethod
    def of(cls, process: Process) -> _Hook | None:
        with suppress(OSError, ValueError):
            for report in Path(f"/proc/{process.pid}/fd").iterdir():
                if re.search(
                    rf"[:/]{REPORT_NAME}\w* \(deleted\)$", process.descriptor(report.name)
                ):
                    with report.open() as file:
                        pid, asker = file.readline().split()
                    # A fork inherits its parent's files, and not the thread.
                    if int(pid) == process.pid and process.descriptor(asker).startswith("pipe:"):
                        return cls(process, report, asker)
        return None

    def ask(self) -> bool:
        with suppress(OSError):
            pipe = os.open(self._report.with_name(self._asker), os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as file:
                return bool(file.write(b"?"))
        return False

    def dump(self) -> bool:
        """Have faulthandler write the stacks, if it still handles the signal."""
        caught = re.search(r"(?m)^SigCgt:\s*(\w+)", read_text(f"/proc/{self.process.pid}/status"))
        if handled := bool(caught and int(caught[1], 16) >> (DUMP_SIGNAL - 1) & 1):
            self.process.signal(DUMP_SIGNAL)
        return handled

    def answer(self) -> ProcessStacks | None:
        with suppress(OSError, ValueError, SyntaxError), self._report.open("rb") as file:
            file.seek(self._read)
            text = file.read().decode(errors="replace")
            if told := re.search(r"^\[.*\]$", text, re.MULTILINE):
                return _stacks_of(self.process, "hook", ast.literal_eval(told[0]))
            # faulthandler writes a few bytes at a time, and nothing marks its end.
            time.sleep(0.05 if text else 0)
            if text and not file.read():
                threads = [
                    (
                        masked_name(name) or ident,
                        None,
                        [(f, p, int(n)) for p, n, f in _DUMPED_FRAME.findall(s)],
                    )
                    for ident, name, s in _DUMPED_THREAD.findall(text)
                    if not any(f" in {function}\n" in s for function in _HOOK_THREAD)
                ]
                return _stacks_of(self.process, "faulthandler", threads) if threads else None
        return None


def _collect(hooks: list[_Hook], timeout: float) -> dict[Process, ProcessStacks]:
    found: dict[Process, ProcessStacks] = {}
    deadline = time.monotonic() + timeout
    while hooks and time.monotonic() < deadline:
        time.sleep(0.02)
        found.update((hook.process, answer) for hook in hooks if (answer := hook.answer()))
        hooks = [hook for hook in hooks if hook.process not in found and hook.process.alive()]
    return found


def _spy(program: str, process: Process, deadline: float) -> ProcessStacks | None:
    with suppress(OSError, ValueError, KeyError, TypeError, subprocess.SubprocessError):
        output = subprocess.check_output(
            [program, "dump", "--json", "--nonblocking", "--pid", str(process.pid)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=max(0.5, deadline - time.monotonic()),
        )
        threads = [
            (
                thread["thread_name"] or hex(thread["thread_id"]),
                thread["os_thread_id"],
                [(frame["name"], frame["filename"], frame["line"]) for frame in thread["frames"]],
            )
            for thread in json.loads(output)
            if not any(frame["name"] in _HOOK_THREAD for frame in thread["frames"][-1:])
        ]
        return _stacks_of(process, "py-spy", threads)
    return None


def _from_the_kernel(process: Process) -> ProcessStacks:
    """Return only the kernel function that each thread sleeps in."""
    threads = []
    for task in Path(f"/proc/{process.pid}/task").glob("*"):
        with suppress(OSError):
            name, waits_in = ((task / n).read_text(errors="replace") for n in ("comm", "wchan"))
            frames = [(waits_in, "kernel", None)] if waits_in.strip("0") else []
            threads.append((masked_name(name.strip()), int(task.name), frames))
    return _stacks_of(process, "kernel", threads)


def _stacks_of(process: Process, source: Any, threads: Iterable[Any]) -> ProcessStacks:
    described: list[ThreadStack] = [
        {
            "name": redact(str(name)),
            "state": _STATES.get(process.thread_state(task)),
            "frames": [_frame(process, *frame) for frame in frames],
        }
        for name, task, frames in list(threads)[:_MAX_THREADS]
    ]
    described.sort(key=lambda thread: (thread["name"] != "MainThread", thread["name"]))
    return {"pid": process.pid, "command": process.label(), "source": source, "threads": described}


def _frame(process: Process, function: str, file: str, line: int | None) -> Frame:
    code, path = "", Path(f"/proc/{process.pid}/cwd", file)
    with suppress(OSError, ValueError):
        if line and path.is_file() and path.stat().st_size < _MAX_SOURCE_BYTES:
            code = redact(linecache.getline(str(path), line)).strip()[:200]
    return {"function": redact(function), "file": redact(file), "line": line, "code": code}
