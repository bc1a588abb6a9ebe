"""The findings about a run's machine: its memory, its disks and its GPUs."""

from __future__ import annotations

from ..common.messages import ENDED_STATES, Finding, State
from ..common.text import count
from ..logs.failures import as_warning, errors_in, finding, observed
from .supervisor_state import SupervisorState

# The errors with which a job fails when its GPU is gone.
_SIGNS_OF_A_LOST_GPU = frozenset(
    {"cuda-unavailable", "gpu-library-error", "illegal-access", "nccl-error", "nccl-timeout"}
)


def with_machine_findings(
    found: list[Finding], supervision: SupervisorState, state: State
) -> list[Finding]:
    """Add what the supervisor has seen of the machine to the findings of a run in this state."""
    if state in ("succeeded", "stopped"):
        return found
    kinds, causes = {one["id"] for one in errors_in(found)}, []
    notes = _memory(supervision, killed="killed" in kinds)
    notes += [as_warning(full_disk(folder)) for folder in supervision["full_disks"]]
    if lost := supervision.get("lost_gpu"):
        broken = state in ("degraded", "stalled", "failed")
        if broken and (lost["in_use"] or kinds & _SIGNS_OF_A_LOST_GPU):
            causes.append(observed("gpu-lost", lost["message"]))
        else:
            notes.append(as_warning(observed("gpu-lost", lost["message"])))
    for warning in supervision.get("warnings", []):
        explains = warning["id"] == "gpu-memory-growing" and "cuda-oom" in kinds
        if explains or warning["id"] == "gpu-unresponsive" or state not in ENDED_STATES:
            notes.append(warning)
    known = {one["message"] for one in found}
    return [
        *(cause for cause in causes if cause["message"] not in known),
        *found,
        *(note for note in notes if note["message"] not in known),
    ]


def full_disk(folder: str) -> Finding:
    kind = "shm-full" if folder == "/dev/shm" else "disk-full"
    return observed(kind, f"the disk at {folder} has no space left")


def _memory(supervision: SupervisorState, killed: bool) -> list[Finding]:
    if supervision["oom_kills"] and not killed:
        message = f"the job's cgroup counted {count(supervision['oom_kills'], 'OOM kill')}"
        return [finding("memory-pressure", message)]
    if supervision["starved"]:
        return [finding("memory-pressure", "the job's cgroup spends its time short of RAM")]
    return []
