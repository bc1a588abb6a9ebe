"""What the mock has counted, and what torch has compiled. Import this only on the mock."""

import ctypes
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch._dynamo.callback import callback_handler

HOST = -1

native = ctypes.PyDLL(None)
native.mock_take_counts.restype = ctypes.c_char_p


@dataclass(frozen=True)
class Counts:
    kernels: Counter[str]
    """Those that the host launched. A CUDA graph counts as one."""
    replayed: Counter[str]
    """The kernels that CUDA graphs ran."""
    syncs: Counter[str]
    """The host's waits, by kind: stream, event, device or cudaFree."""
    copies: Counter[tuple[int, int]]
    """By source and destination, each a GPU's index or HOST."""
    copied_bytes: Counter[tuple[int, int]]
    wrong_gpu: Counter[str]
    """Launches whose stream, code or tensors belong to another GPU than the current one."""
    races: Counter[str]
    bad_captures: Counter[str]
    """Calls that a thread must not make while it captures a CUDA graph."""

    def bytes_through(self, gpu: int) -> int:
        """All that was copied to this GPU and from it."""
        return sum(n for route, n in self.copied_bytes.items() if route.count(gpu) == 1)


def take() -> Counts:
    """Return the counts of all threads since the last call."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for line in native.mock_take_counts().decode().splitlines():
        kind, name, count = line.split("\t")
        found[kind][name] += int(count)
    copies, copied_bytes = (
        Counter({_route(name): n for name, n in found[kind].items()}) for kind in ("copy", "bytes")
    )
    faults = found["wrong_gpu"], found["race"], found["bad_capture"]
    return Counts(found["kernel"], found["replayed"], found["sync"], copies, copied_bytes, *faults)


def _route(name: str) -> tuple[int, int]:
    source, destination = map(int, name.split())
    return source, destination


def contexts() -> list[int]:
    """The GPUs on which this process has opened a context."""
    return [gpu for gpu in range(torch.cuda.device_count()) if native.mock_has_context(gpu)]


@contextmanager
def compiles() -> Iterator[list[str]]:
    """Collect the thread's name each time that a forward or a backward pass begins to compile."""
    threads: list[str] = []

    def note(_arguments: object) -> None:
        threads.append(threading.current_thread().name)

    callback_handler.register_start_callback(note)
    try:
        yield threads
    finally:
        callback_handler.remove_start_callback(note)
