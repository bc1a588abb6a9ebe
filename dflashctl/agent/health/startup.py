"""Decide whether a launched job has started. The laptop uses the same rule for a group."""

from __future__ import annotations

from typing import Literal

from ..common.messages import BAD_STATES, ENDED_STATES, RunStatus
from ..logs.failures import failure_of


def start_state(status: RunStatus, progressed: bool) -> Literal["starting", "started", "failed"]:
    """Return how the start went. `progressed` says that the job has shown a step or a loss."""
    if status["state"] in BAD_STATES or any(failure_of(f).fails_launch for f in status["findings"]):
        return "failed"
    return "started" if progressed or status["state"] in ENDED_STATES else "starting"
