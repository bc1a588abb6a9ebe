"""Follow the readings of a run's GPUs: which are lost, and whose memory keeps growing."""

from __future__ import annotations

from typing import TypedDict

from ..common.errors import DriverError
from ..common.messages import Finding, Gpu
from ..logs.failures import finding
from .forecast import Forecast
from .gpus import describe_fault, visible_gpus
from .supervisor_state import LostGpu

# One slow answer may be a busy machine.
_HANGS_IN_A_ROW = 2
# The allocator takes most of its memory in the first steps.
_WARM_UP_SECONDS = 120.0
_REACH = 2.0


class Reading(TypedDict):
    gpus: list[Gpu]
    devices: list[int]  # the N of each one's /dev/nvidiaN


class GpuWatch:
    def __init__(self, visible: str | None) -> None:
        """`visible` is the job's CUDA_VISIBLE_DEVICES."""
        self._visible = visible
        self.opened: set[int] = set()  # the N of each /dev/nvidiaN that the job has had open
        self.lost: LostGpu | None = None
        self.has_no_driver = False  # nvidia-smi fails, and has never listed a GPU
        # Cards are known by the first reading, since the loss of one may renumber the others.
        self._first: Reading | None = None
        self._hangs: list[DriverError] = []
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._forecasts: dict[int, Forecast] = {}
        self._first_step: float | None = None

    @property
    def has_nothing_to_watch(self) -> bool:
        return self._first is not None and not self._cards()

    @property
    def unresponsive(self) -> bool:
        return len(self._hangs) >= _HANGS_IN_A_ROW

    def note(self, reading: Reading, now: float, training: bool) -> None:
        self._first, self._hangs, self.has_no_driver = self._first or reading, [], False
        if training and self._first_step is None:
            self._first_step = now
        warm = training and now - (self._first_step or 0) >= _WARM_UP_SECONDS
        faults = []
        for card in self._cards():
            gpu = next((gpu for gpu in reading["gpus"] if _is_the_same(card, gpu)), None)
            if not gpu:
                faults.append(f"nvidia-smi no longer lists GPU {card['index']}")
            elif gpu["fault"]:
                faults.append(describe_fault(gpu))
            elif warm and (used := gpu["memory_used_mib"]) and (total := gpu["memory_total_mib"]):
                self._forecasts.setdefault(card["index"], Forecast(_REACH)).add(now, total - used)
        self.lost = {"message": "; ".join(faults), "in_use": self._in_use} if faults else None

    def note_error(self, error: DriverError) -> None:
        """Other errors, such as libraries that an upgrade replaced, do a running job no harm."""
        self._hangs = [*self._hangs[-_HANGS_IN_A_ROW:], error] if error.hung else []
        self.has_no_driver = not (self._first or error.hung or error.lost)
        if error.lost:  # any card may be the lost one
            has_all = bool(self._first and self._cards() == self._first["gpus"])
            self.lost = {"message": error.message, "in_use": self._in_use and has_all}

    def warnings(self, run_seconds_left: float) -> list[Finding]:
        found = []
        if self.unresponsive:
            found.append(finding("gpu-unresponsive", self._hangs[-1].message))
        for index, forecast in self._forecasts.items():
            if (left := forecast.seconds_left()) is not None and left < run_seconds_left:
                message = f"the memory in use on GPU {index} keeps growing, and will soon run out"
                found.append(finding("gpu-memory-growing", message))
        return found

    @property
    def _in_use(self) -> bool:
        return self._visible is not None or bool(self.opened)

    def _cards(self) -> list[Gpu]:
        """Return the cards that the run was given, else those that it has opened, else all."""
        if not self._first:
            return []
        gpus = self._first["gpus"]
        if self._visible is not None:
            return visible_gpus(gpus, self._visible)
        return [g for g, n in zip(gpus, self._first["devices"]) if n in self.opened] or gpus


def _is_the_same(card: Gpu, gpu: Gpu) -> bool:
    if card["uuid"] and gpu["uuid"]:
        return card["uuid"] == gpu["uuid"]
    return card["index"] == gpu["index"]
