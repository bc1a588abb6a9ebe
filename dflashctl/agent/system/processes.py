"""Processes, read from /proc. Each is identified by its pid and start time, never by name."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from ..common.files import read_text
from ..common.secrets import mask_half
from ..common.text import redact


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class ProcessId(TypedDict):
    """The identity of a process, as records store it."""

    pid: int
    started: int
    boot: str


@dataclass(frozen=True)
class Process:
    pid: int
    started: int  # in clock ticks since boot
    name: str = field(compare=False)
    parent: int = field(compare=False)
    session: int = field(compare=False)
    has_terminal: bool = field(compare=False)
    ignored_signals: int = field(compare=False)
    caught_signals: int = field(compare=False)

    @classmethod
    def find(cls, pid: int) -> Process | None:
        """Return the live process with this pid. A zombie counts only while threads remain."""
        try:
            head, fields = _stat(f"/proc/{pid}")
        except OSError:
            return None
        if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
            return None
        return cls(
            pid=pid,
            started=int(fields[19]),
            name=os.fsdecode(head.partition(b"(")[2]),
            parent=int(fields[1]),
            session=int(fields[3]),
            has_terminal=fields[4] != b"0",
            ignored_signals=int(fields[30]),
            caught_signals=int(fields[31]),
        )

    @classmethod
    def recall(cls, known: ProcessId) -> Process | None:
        process = cls.find(known["pid"])
        return process if process and process.identity() == known else None

    def identity(self) -> ProcessId:
        return {"pid": self.pid, "started": self.started, "boot": boot_id()}

    @property
    def is_python(self) -> bool:
        """Whether it runs Python, under that name or as a script such as torchrun."""
        with suppress(OSError):
            return os.path.basename(os.readlink(f"/proc/{self.pid}/exe")).startswith("python")
        return False

    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / os.sysconf("SC_CLK_TCK")

    def alive(self) -> bool:
        return Process.find(self.pid) == self

    def signal(self, number: int) -> None:
        """Signal this process, and never a later one that got its pid."""
        if self.alive():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def ignores(self, number: int) -> bool:
        return bool(self.ignored_signals >> (number - 1) & 1)

    def catches(self, number: int) -> bool:
        return bool(self.caught_signals >> (number - 1) & 1)

    def arguments(self) -> list[str]:
        return self._words("cmdline")

    def environment(self) -> dict[str, str]:
        return {
            name: value for name, _, value in (w.partition("=") for w in self._words("environ"))
        }

    def descriptor(self, number: int | str) -> str:
        """Return a file descriptor's target, such as `/dev/nvidia0` or `pipe:[123]`."""
        try:
            return os.readlink(f"/proc/{self.pid}/fd/{number}")
        except OSError:
            return ""

    def open_files(self) -> set[str]:
        try:
            return {self.descriptor(name) for name in os.listdir(f"/proc/{self.pid}/fd")}
        except OSError:
            return set()

    def usage(self) -> tuple[float, int]:
        """Return the CPU seconds and the bytes of I/O so far, including dead children's."""
        ticks = moved = 0
        with suppress(OSError):
            fields = _stat(f"/proc/{self.pid}")[1]
            ticks = sum(map(int, fields[11:15]))
            counters = Path(f"/proc/{self.pid}/io").read_text()
            moved = sum(map(int, re.findall(r"^(?:[rw]char|read_bytes): (\d+)", counters, re.M)))
        return ticks / os.sysconf("SC_CLK_TCK"), moved

    def wake_ups(self) -> int:
        """Return how often the main thread has slept. In a deadlock, this stands still."""
        status = read_text(f"/proc/{self.pid}/status")
        return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.M)))

    def waits_for_a_device(self) -> bool:
        """Whether a thread is in uninterruptible I/O, as while a checkpoint is flushed."""
        with suppress(OSError):
            return "D" in map(self.thread_state, os.listdir(f"/proc/{self.pid}/task"))
        return False

    def thread_state(self, task: object) -> str:
        """Return the kernel's letter for a thread's state, or "" if the thread is gone."""
        with suppress(OSError, IndexError):
            return _stat(f"/proc/{self.pid}/task/{task}")[1][0].decode().upper()
        return ""

    def label(self) -> str:
        """Return a name such as `python3 train.py`, without arguments, which may be secret."""
        name, words = masked_name(self.name), list(map(redact, self.arguments()))
        if words[1:2] == ["-m"]:
            return " ".join([name, *words[1:3]])
        scripts = [os.path.basename(word) for word in words[1:] if word.endswith((".py", ".sh"))]
        return " ".join([name, *scripts[:1]])

    def _words(self, name: str) -> list[str]:
        try:
            data = Path(f"/proc/{self.pid}/{name}").read_bytes()
        except OSError:
            return []
        return os.fsdecode(data).split("\0")[:-1]


def masked_name(name: str) -> str:
    """Mask the kernel's name of a process or a thread, which it cuts at 15 bytes."""
    return redact(mask_half(name.rstrip("\ufffd")) if len(os.fsencode(name)) >= 15 else name)


def all_processes() -> list[Process]:
    found = (Process.find(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in found if process]


def with_descendants(roots: Iterable[Process], processes: list[Process]) -> set[Process]:
    """Return the `processes` that are among `roots` or descend from one."""
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    wanted = set(roots)
    pending = [process for process in processes if process in wanted]
    family: set[Process] = set()
    while pending:
        process = pending.pop()
        if process not in family:
            family.add(process)
            pending += children.get(process.pid, [])
    return family


def _stat(folder: str) -> tuple[bytes, list[bytes]]:
    """Split a stat file into the pid and name, and the fields from the state on."""
    head, _, tail = Path(folder, "stat").read_bytes().rpartition(b") ")
    return head, tail.split()
