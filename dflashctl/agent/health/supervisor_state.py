"""What the supervisor knows about a run beyond its log. It is stored in supervision.json."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..common.messages import Finding
from .stalls import Stall


class Intervention(TypedDict):
    """The verdict that the supervisor acted on. It stands whatever the job prints afterwards."""

    state: Literal["degraded", "stalled", "queued"]
    findings: list[Finding]


class SupervisorState(TypedDict):
    attempt_started: float
    restarts: list[str]  # the finding id that caused each restart
    stall: Stall | None
    intervention: Intervention | None
    gave_up: str | None
    oom_kills: int  # in this attempt
    starved: bool
    full_disks: list[str]


def initial_state(started: float) -> SupervisorState:
    return {
        "attempt_started": started,
        "restarts": [],
        "stall": None,
        "intervention": None,
        "gave_up": None,
        "oom_kills": 0,
        "starved": False,
        "full_disks": [],
    }
