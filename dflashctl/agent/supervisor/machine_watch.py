"""Sample a run's memory, disks and GPUs, each at its own pace, into the supervisor's state."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

from ..common.errors import DriverError
from ..health.disk_watch import DiskWatch
from ..health.evidence import Evidence
from ..health.gpu_watch import GpuWatch
from ..health.gpus import NONE_VISIBLE
from ..health.machine import with_machine_findings
from ..health.supervisor_state import SupervisorState
from ..logs.failures import finding
from ..store.runs import Run
from ..system.environment import find_program
from ..system.nvidia import open_devices
from ..system.processes import all_processes
from ..system.resources import (
    free_bytes,
    full_disks,
    linked_folders,
    memory_cgroup,
    one_for_each_disk,
    read_memory,
)
from .gpu_sampler import GpuSampler
from .handoff import Job

_SECONDS_BETWEEN_SAMPLES = 1.0
# Writing a checkpoint causes brief memory pressure, so a change has to last this long.
_STARVED_SECONDS = 15.0
# The time between readings of the GPUs doubles up to the longest, since most faults come early.
_FIRST_GPU_INTERVAL = 4.0
_LONGEST_GPU_INTERVAL = 60.0
# How long the verdict of a failed attempt waits for nvidia-smi.
_LAST_READING_SECONDS = 5.0
# A warning that comes back sooner than this gets no second notice.
_QUIET_SECONDS = 3600.0


class MachineWatch:
    def __init__(self, run: Run, job: Job) -> None:
        """Call this before the supervisor becomes a subreaper."""
        self._run, visible = run, job["env"].get("CUDA_VISIBLE_DEVICES")
        may_use_gpus = visible not in NONE_VISIBLE and find_program("nvidia-smi", job["place"])
        self._sampler = GpuSampler(job["place"]) if may_use_gpus else None
        self._gpus = GpuWatch(visible)
        self._gpus_due, self._gpu_interval = 0.0, _FIRST_GPU_INTERVAL
        folders = [*run.disks(), *linked_folders(run.workspace.tag_folder(run.tag))]
        self._disks = [DiskWatch(str(folder)) for folder in one_for_each_disk(folders)]
        self._cgroup = memory_cgroup()
        self._last_seen: dict[str, float] = {}  # by kind of warning
        self._due = 0.0
        self._has_news = False

    def begin_attempt(self, state: SupervisorState) -> None:
        self._state = state
        self._earlier_kills = read_memory(self._cgroup).oom_kills
        self._pressure_agreed = self._run.now()  # when it last agreed with `starved`
        self._last_step: float | None = None
        self._stepped_since_reading = False
        self._gpus.begin_attempt()

    def look(self, evidence: Evidence, final: bool) -> None:
        now, state = self._run.now(), self._state
        if now < self._due and not final:
            return
        self._due = now + _SECONDS_BETWEEN_SAMPLES
        stepped, self._last_step = evidence.last_progress != self._last_step, evidence.last_progress
        self._stepped_since_reading |= stepped
        self._sample_memory(now)
        self._sample_disks(now, stepped)
        if final:
            return
        self._sample_gpus(now)
        eta = evidence.progress["eta_seconds"]
        left = 0 if evidence.finished else eta or math.inf  # a run with no known end goes on
        filling = filter(None, (disk.warning(left) for disk in self._disks))
        state["warnings"] = [*filling, *self._gpus.warnings(left)]
        state["lost_gpu"] = self._gpus.lost
        for kind in {found["id"] for found in with_machine_findings([], state, "running")}:
            self._has_news |= now - self._last_seen.get(kind, -math.inf) > _QUIET_SECONDS
            self._last_seen[kind] = now

    def take_news(self) -> bool:
        news, self._has_news = self._has_news, False
        return news

    def check_the_gpus(self, cancelled: Callable[[], bool]) -> None:
        """Take a fresh reading, which may explain the attempt that has just failed."""
        sampler, deadline = self._sampler, time.monotonic() + _LAST_READING_SECONDS
        if not sampler or self._gpus.unresponsive:
            return
        self._stepped_since_reading = asked = False
        while not sampler.closed and not cancelled() and (sampler.busy or not asked):
            if not sampler.busy:
                sampler.ask()
                asked = True
            self._take_reading(sampler, timeout=0.1)
            if sampler.busy and time.monotonic() > deadline:
                message = f"nvidia-smi gave no answer in {_LAST_READING_SECONDS:.0f} s"
                self._state.setdefault("warnings", []).append(finding("gpu-unresponsive", message))
                break
        self._state["lost_gpu"] = self._gpus.lost

    def _sample_memory(self, now: float) -> None:
        memory, state = read_memory(self._cgroup), self._state
        state["oom_kills"] = memory.oom_kills - self._earlier_kills
        if memory.starved == state["starved"] or now - self._pressure_agreed >= _STARVED_SECONDS:
            state["starved"], self._pressure_agreed = memory.starved, now

    def _sample_disks(self, now: float, stepped: bool) -> None:
        full = self._state["full_disks"] = full_disks(self._run.disks())
        for disk in self._disks:
            if disk.folder in full:
                disk.note_full()
            elif (free := free_bytes(Path(disk.folder))) is not None:
                disk.note(now, free, stepped)

    def _sample_gpus(self, now: float) -> None:
        if not (sampler := self._sampler) or sampler.closed:
            return
        if sampler.busy:
            self._take_reading(sampler)
        elif now >= self._gpus_due:
            self._gpus_due = now + self._gpu_interval
            self._gpu_interval = min(2 * self._gpu_interval, _LONGEST_GPU_INTERVAL)
            self._gpus.opened.update(*map(open_devices, self._run.job(all_processes())))
            if self._gpus.opened or not self._gpus.has_no_driver:
                sampler.ask()

    def _take_reading(self, sampler: GpuSampler, timeout: float = 0) -> None:
        try:
            if reading := sampler.answer(timeout):
                self._gpus.note(reading, self._run.now(), self._stepped_since_reading)
                self._stepped_since_reading = False
        except DriverError as error:
            self._gpus.note_error(error)
        if self._gpus.has_nothing_to_watch:
            sampler.close()
