"""Decide whether a restart can cure a failure, and what has to be free before it."""

from __future__ import annotations

import re
from contextlib import suppress

from ..common.errors import HostError
from ..common.messages import HELD_MIB, Finding, Place
from ..common.text import count
from ..health.evidence import Evidence
from ..health.supervisor_state import SupervisorState
from ..logs.failures import failure_of, may_be_caught
from ..logs.prefilter import shape
from ..store.runs import Run
from ..system.nvidia import read_gpus
from ..system.resources import full_disks, is_listening

_MAX_WITHOUT_PROGRESS = 3
_FIRST_DELAY = 2.0
_MAX_DELAY = 300.0
_RESTART_FREE_BYTES = 100_000_000
_PORT = re.compile(r"(?:port: |:)(\d{2,5})\b(?=,| \(errno)")
_GPU_INDEX = re.compile(r"\bGPU (\d+)(?: has|;)")


class Restarts:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._furthest: int | None = None
        self._last_error: object = None
        self._last_position: object = None
        self._without_progress = 0  # restarts in a row that got no further than the attempts before

    def delay(self) -> float:
        return min(_FIRST_DELAY * 2.0**self._without_progress, _MAX_DELAY)

    def refusal(
        self,
        errors: list[Finding],
        evidence: Evidence,
        supervision: SupervisorState,
        exited_0: bool = False,
    ) -> str | None:
        """Return why the attempt that just ended may not be restarted, or None if it may."""
        done, further = supervision["restarts"], self._got_further(evidence)
        self._without_progress = 0 if further or not done else self._without_progress + 1
        if exited_0 and evidence.finished:
            return "the command did all of its steps and exited with code 0"
        if exited_0 and not evidence.proven_broken and not evidence.stopped_at_an_error:
            return "the command exited with code 0, and only its log's text says that it failed"
        for number, error in enumerate(errors):
            kind, restart = error["id"], failure_of(error).restart
            # An unknown exception after the first error is usually a consequence of that error.
            if number and (restart == "progress" or may_be_caught(error)):
                continue
            if restart == "no":
                return f"a restart cannot cure this: {kind}"
            if kind == "killed" and supervision["oom_kills"]:
                return "a restart cannot cure this: the job ran out of RAM"
            if restart == "once" and not number and kind in done:
                return f"{kind} came back after a restart"
        if refusal := self._refusal_of_an_unknown_error(errors[0], evidence, further):
            return refusal
        if len(done) >= self.limit:
            return f"`restarts` allows {count(self.limit, 'restart')}, and no more"
        if self._without_progress >= _MAX_WITHOUT_PROGRESS:
            return f"{count(self._without_progress, 'restart')} in a row got no further than before"
        return None

    def _refusal_of_an_unknown_error(
        self, error: Finding, evidence: Evidence, further: bool
    ) -> str | None:
        failure, described = failure_of(error), (error["id"], shape(error["message"]))
        repeated, self._last_error = described == self._last_error, described
        if (failure.restart == "progress" or failure.generic) and repeated and not further:
            return "the same error came back, and the job got no further than before"
        if failure.restart == "progress" and not _has_trained(evidence):
            return f"a restart cannot cure this: {error['id']}, before the job had made progress"
        return None

    def _got_further(self, evidence: Evidence) -> bool:
        tracker, seen = evidence.tracker, evidence.seen
        if not (tracker.headway or seen.arrivals):
            return False
        # A log with no step count, or one that starts it over, has only its amount of progress.
        uncounted = not evidence.hook_leads and (tracker.step is None or tracker.laps)
        if uncounted:
            position = (tracker.headway, tracker.step)
            same, self._last_position = position == self._last_position, position
            return not same
        step = evidence.progress["step"] or 0
        further = self._furthest is None or step > self._furthest
        self._furthest = max(self._furthest or 0, step)
        return further


def _has_trained(evidence: Evidence) -> bool:
    """Whether this attempt got past its first step, where a plain bug would have shown."""
    seen = evidence.seen
    return evidence.tracker.headway > 2 or bool(
        seen.counter and (seen.step or 0) > 1 and seen.arrivals
    )


def obstacle(run: Run, place: Place, errors: list[Finding]) -> str | None:
    """Return the disk, port or GPU that has to be free before a restart, and is not yet."""
    for error in errors:
        kind, message = error["id"], error["message"]
        if kind == "disk-full" and (full := full_disks(run.disks(), _RESTART_FREE_BYTES)):
            return f"space on the disk at {full[0]}"
        port = _PORT.search(message) if kind == "port-in-use" else None
        if port and is_listening(int(port[1])):
            return f"port {port[1]}"
        if kind == "cuda-oom" and (gpu := _held_gpu(run, place, message)) is not None:
            return f"the memory of GPU {gpu}"
    return None


def _held_gpu(run: Run, place: Place, message: str) -> int | None:
    """Return the GPU that ran out of memory, if another process still holds it."""
    with suppress(HostError, IndexError):
        used = {gpu["index"]: gpu["memory_used_mib"] or 0 for gpu in read_gpus(place)}
        visible = run.record["gpus"] or sorted(used)
        named = _GPU_INDEX.search(message)
        suspects = [visible[int(named[1])]] if named else visible
        if all(used.get(index, 0) >= HELD_MIB for index in suspects):
            return suspects[0]
    return None
