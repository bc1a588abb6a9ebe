"""Combine what the hook observed with what the log says. Facts decide, and text explains."""

from __future__ import annotations

import copy
from dataclasses import replace

from ..common.messages import Finding, Metrics, Progress
from ..logs.analyzer import LogAnalyzer
from ..logs.diagnosis import diagnose, is_degraded, nan_loss, open_errors
from ..logs.error_events import ErrorEvent
from ..logs.failures import as_warning
from .observations import Death, Observations

# The hook and the log report one moment up to this far apart.
LAG = 1.0


class Evidence:
    """One attempt's progress and errors, as of now. Without the hook, `seen` is empty."""

    def __init__(self, analyzer: LogAnalyzer, seen: Observations) -> None:
        self.analyzer, self.tracker, self.seen = analyzer, analyzer.tracker, seen

    @property
    def hook_leads(self) -> bool:
        """Whether the step comes from the hook. A step that the job prints outranks a count."""
        seen, printed = self.seen, self.tracker.progress
        if seen.step is None or printed["source"] == "pattern":
            return False
        if printed["step"] is None or seen.counter == "framework":
            return True
        # The log's counter has ended and the optimizer goes on, so that one counted something else.
        later = (seen.last_progress or 0) > (self.tracker.last_progress or 0) + 2 * LAG
        return self.tracker.finished and later

    @property
    def log_is_ahead(self) -> bool:
        """Whether the log has shown a step well after the last one that the hook reported."""
        return (self.tracker.last_progress or 0) > (self.seen.last_progress or 0) + 2 * LAG

    @property
    def progress(self) -> Progress:
        progress, seen = self.tracker.progress.copy(), self.seen
        if self.hook_leads:
            rate, left = seen.steps_per_s, (seen.total or 0) - (seen.step or 0)
            progress["step"], progress["total_steps"] = seen.step, seen.total
            progress["steps_per_s"], progress["source"] = rate, "hook"
            progress["eta_seconds"] = left / rate if rate and seen.total and left >= 0 else None
        printed = progress["loss"] is not None or self.tracker.bad_losses
        if seen.loss_name and progress["source"] != "pattern" and (self.hook_leads or not printed):
            progress["loss"] = self.metrics.get(seen.loss_name)
            progress["source"] = progress["source"] or "hook"
        return progress

    @property
    def metrics(self) -> Metrics:
        return {**self.tracker.metrics, **self.seen.metrics}

    @property
    def progressed(self) -> bool:
        """Whether the run has trained, in this attempt or an earlier one."""
        return self.tracker.progressed or self.seen.progressed

    @property
    def last_progress(self) -> float | None:
        """The time of this attempt's last step."""
        return max(
            filter(None, [self.tracker.last_progress, self.seen.last_progress]), default=None
        )

    @property
    def moved(self) -> float | None:
        """The time of the last step or other sign of life."""
        return max(filter(None, [self.tracker.moved, self.seen.moved]), default=None)

    @property
    def finished(self) -> bool:
        """Whether the job has reached the total that it stated."""
        return self.seen.finished if self.hook_leads else self.tracker.finished

    def diverged(self, ended: bool = False) -> bool:
        return bool(nan_loss(max(self.tracker.bad_losses, self.seen.bad_losses), ended))

    @property
    def degraded(self) -> bool:
        return self.diverged() or is_degraded(self._corrected(failed=False))

    @property
    def proven_broken(self) -> bool:
        """Whether the job is degraded by more than text, so that it may be stopped at once."""
        proofs = [death for death in self.seen.deaths if death["role"] in ("job", "unclear")]
        dead = {death["event"]["thread"] for death in proofs} - {None}
        return self.diverged() or any(event["thread"] in dead for event in self._events())

    @property
    def stopped_at_an_error(self) -> bool:
        """Whether no step has followed the last dead thread."""
        dead = [event for event in self._events() if event["thread"]]
        return any(self.tracker.headway - event["headway"] <= 2 for event in dead)

    @property
    def ended_in_a_crash(self) -> bool:
        """Whether an exception ended one of the job's own Pythons, and no step has followed."""
        return any(map(self._is_final_crash, self.seen.deaths))

    def came_late(self, death: Death) -> bool:
        """Whether a thread died when the training was over."""
        event = death["event"]
        printed = next((e for e in reversed(self.analyzer.errors.found) if _same(e, event)), None)
        if printed:
            return self._printed_late(printed)
        on_time = death["steps_before"] == self.seen.steps_seen and self._ended_the_progress(death)
        return event["thread"] != "MainThread" and self.finished and on_time

    def unchecked_claims(self) -> list[ErrorEvent]:
        """Return the log's dead threads that the supervisor has not yet compared with the facts."""
        checked = self.seen.checked_serial
        return [
            e for e in self.analyzer.errors.found if e["thread"] and (e["serial"] or 0) > checked
        ]

    def open_errors(self, failed: bool = False) -> list[ErrorEvent]:
        return open_errors(self._corrected(failed), failed)

    def findings(self, python: str, ended: bool = True, failed: bool = False) -> list[Finding]:
        found = diagnose(self._corrected(failed), python, ended, failed)
        diverged = nan_loss(self.seen.bad_losses, ended)  # `diagnose` has judged the log's losses
        if diverged and not any(one["id"] == "diverged" for one in found):
            found.insert(sum(one["severity"] == "error" for one in found), diverged)
        found += self._survived_deaths(python)
        observed = [death["event"] for death in self.seen.deaths]
        for one in found:
            one["line"] = one["line"] or None
            if any(_same(one, event) for event in observed) or (
                one["id"] == "diverged" and self.seen.bad_losses
            ):
                one["evidence"] = "observed"
        return found

    def _corrected(self, failed: bool) -> LogAnalyzer:
        return self._with(self._events(failed))

    def _with(self, events: list[ErrorEvent]) -> LogAnalyzer:
        analyzer = copy.copy(self.analyzer)
        analyzer.errors = replace(analyzer.errors, found=events)
        return analyzer

    def _events(self, failed: bool = False) -> list[ErrorEvent]:
        """Return the log's error events, without false deaths and with those that it missed."""
        events: list[ErrorEvent] = [
            {**e, "thread": None, "fatal": False} if e["serial"] in self.seen.refuted else e
            for e in self.analyzer.errors.found
        ]
        for death in self.seen.deaths:
            event = death["event"]
            printed = next((e for e in reversed(events) if _same(e, event)), None)
            if event["thread"]:
                if not printed and death["role"] == "job" and not self.came_late(death):
                    events.append(event)
            elif failed and self._is_final_crash(death):
                events = [{**e, "fatal": True} if e is printed else e for e in events]
                events += [] if printed else [event]
        return [e for e in events if not (e["thread"] and self._printed_late(e))]

    def _survived_deaths(self, python: str) -> list[Finding]:
        """Return warnings about the log's dead threads that cost the training nothing."""
        printed = [e for e in self.analyzer.errors.found if e["serial"] not in self.seen.refuted]
        late = [event for event in printed if event["thread"] and self._printed_late(event)]
        found = diagnose(self._with(late), python) if late else []
        return [as_warning(one) for one in found if one["thread"]]

    def _printed_late(self, event: ErrorEvent) -> bool:
        """The same as `came_late`, for a thread whose traceback is in the log."""
        deaths = [death for death in self.seen.deaths if _same(death["event"], event)]
        death = next((death for death in deaths if death["role"] != "survived"), None)
        if deaths and not death:
            return True
        if event["thread"] == "MainThread" or not (event["line"] and self.finished):
            return False
        if death and self.hook_leads:
            return death["steps_before"] == self.seen.steps_seen
        return self.tracker.headway - event["headway"] <= 1  # a bar is drawn once more as it closes

    def _is_final_crash(self, death: Death) -> bool:
        ends_process = not death["event"]["thread"]
        return ends_process and death["role"] == "job" and self._ended_the_progress(death)

    def _ended_the_progress(self, death: Death) -> bool:
        return (death["event"]["time"] or 0) + LAG >= (self.last_progress or 0)


def _same(one: Finding | ErrorEvent, other: ErrorEvent) -> bool:
    """Whether both describe one exception: that of one thread, or with one message."""
    if one["thread"] or other["thread"]:
        return one["thread"] == other["thread"]
    return one["message"] == other["message"]
