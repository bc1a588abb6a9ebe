"""What only the supervisor knows of a run, beyond its log. It is kept in supervision.json."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..common.messages import Finding
from .stalls import Stall


class Intervention(TypedDict):
    """The verdict on which the supervisor acts. What the job prints as it stops changes nothing."""

    state: Literal["degraded", "stalled", "queued"]
    findings: list[Finding]


class SupervisorState(TypedDict):
    attempt_started: float
    restarts: list[str]  # the id of each one's cause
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
