"""The finding for a log in which no progress was read."""

from __future__ import annotations

from ..common.messages import Finding
from ..common.text import redact
from .failures import finding
from .progress.proposal import propose_pattern

# How much of a log's end is enough to propose a pattern.
SAMPLE_LENGTH = 1 << 16


def missing_progress(ending: str, always: bool = False) -> list[Finding]:
    """Return the finding if a pattern fits the end of the log, and with `always` in any case."""
    if pattern := propose_pattern(redact(ending)):
        quoted = pattern.replace("'", "''")
        advice = f"if this fits the job's lines, add it to hosts.yaml: progress_pattern: '{quoted}'"
        return [finding("no-progress", "no step or loss was recognised in the log", advice)]
    return [finding("no-progress", "no step has been seen since the launch")] if always else []
