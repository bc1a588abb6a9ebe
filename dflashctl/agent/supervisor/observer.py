"""Turn the hook's facts, from any number of processes, into the observations of one run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import get_args

from ..common.secrets import KNOWN, mask_half
from ..common.text import redact, strip_controls
from ..health.evidence import Evidence
from ..health.observations import Death, Observations, Role
from ..hook import facts
from ..hook.connection import LEFT_OUT
from ..hook.stacks import REPORT_NAME
from ..logs.analyzer import LogAnalyzer
from ..logs.error_events import MAX_THREADS, ErrorEvent, Moment, new_event
from ..logs.progress.names import has_room_for
from ..store.curves import HookCurves
from ..system.processes import Process
from .receiver import POLL_DELAY, Receiver, Sender

_TRUST = (None, *get_args(facts.Counter))
# When processes do different things, the first of these holds the others up.
_ACTIVITIES = (
    *("compiling", "downloading", "loading weights"),
    *("preparing data", "importing", "waiting for peers"),
)
_MAX_ENDED_PROCESSES = 20
_MAX_NAME_LENGTH = 100
_SHORT_LIVED = 5.0


class Observer:
    def __init__(self, secrets: Sequence[str] = KNOWN) -> None:
        self.receiver = Receiver()
        self.seen, self.curves = Observations(), HookCurves()
        # The last Pythons to end that were no helpers of another.
        self.ended: deque[Sender] = deque(maxlen=_MAX_ENDED_PROCESSES)
        self._secrets = secrets
        self._leader: Sender | None = None  # the process whose step is the run's
        self._newest: Sender | None = None  # the last Python to start that is no helper of another
        self._sources: list[Sender] = []  # of each of `seen.deaths`
        self._reporters: dict[str, Sender] = {}  # of each metric
        self._last_loss_name: str | None = None
        self._lowest_rank = math.inf

    def begin_attempt(self) -> None:
        self.seen, self._leader = self.seen.after_restart(), None
        self.ended.clear()
        self._sources.clear()
        self.curves.expect_a_rewind()

    @property
    def activity(self) -> str | None:
        """What the job is busy with, before its first step."""
        names = {sender.activity for sender in self.receiver.senders}
        return next((name for name in _ACTIVITIES if name in names), None)

    def look(self, now: float, has_stepped: bool) -> bool:
        """Take in the new facts. Return whether any process with the hook has been running."""
        hooked = False
        for sender, fact in self.receiver.read(now):
            hooked = True
            sender.joined_late |= has_stepped and sender.connected_at == now
            if fact is None:
                if sender.stepped or not sender.nested:
                    self.ended.append(sender)
                continue
            with suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError):
                self._note(sender, fact, now)  # a malformed fact must not end the supervision
        return hooked or bool(self.receiver.senders)

    def revise(self, evidence: Evidence) -> None:
        """Draw the conclusions that need both the newest facts and the newest text."""
        seen, last, live = self.seen, evidence.last_progress or 0, self.receiver.senders
        for death, sender in zip(seen.deaths, self._sources):
            death["role"] = self._revised_role(death, sender, evidence)
        authors = [sender for sender in live if sender.stepped]
        tracker = evidence.tracker
        if seen.counter and not authors and evidence.log_is_ahead and tracker.counts_in_lines:
            seen.yield_to_the_log(tracker.metrics)  # a later stage, whose steps are only printed
        if not seen.counter or evidence.log_is_ahead:
            authors = [sender for sender in live if sender.connected_at < last - POLL_DELAY]
        seen.trainer_ended = not authors and any(sender.ran_at(last) for sender in self.ended)

    def _is_training(self) -> bool:
        return any(sender.stepped for sender in self.receiver.senders)

    def _revised_role(self, death: Death, sender: Sender, evidence: Evidence) -> Role:
        role, last = death["role"], evidence.last_progress or 0
        role = "job" if sender.stepped and role != "survived" else role
        if sender.closed_at is None or role == "survived":
            return role
        if death["event"]["thread"]:
            stepped_on = self._is_training() or (
                sender.joined_late and last > sender.closed_at + POLL_DELAY
            )
            spared = stepped_on if role == "helper" else evidence.came_late(death)
            return "survived" if spared else role
        # A script that goes on to another Python has only probed, as with `python -c 'import x'`.
        newest, died = self._newest or sender, death["event"]["time"] or 0
        went_on = newest is not sender and newest.connected_at >= died
        return "helper" if went_on and last < sender.connected_at else role

    def check_claims(self, claims: list[ErrorEvent], job: Iterable[Process], hooked: bool) -> None:
        """Compare new tracebacks of threads in the log with the deaths that the hook saw."""
        seen = self.seen
        seen.checked_serial = max(event["serial"] or 0 for event in claims)
        dead = {death["event"]["thread"] for death in seen.deaths}
        # Beside a training, a short-lived Python is a sandbox, or has yet to load the hook.
        if self._is_training():
            job = [process for process in job if process.age() > _SHORT_LIVED]
        if hooked and len(dead) < MAX_THREADS and not any(map(_lacks_the_hook, job)):
            seen.refuted += [e["serial"] or 0 for e in claims if e["thread"] not in dead]

    def _note(self, sender: Sender, fact: facts.Fact, now: float) -> None:
        if fact["kind"] == "hello":
            sender.rank = None if fact["rank"] is None else int(fact["rank"])
            sender.nested = fact["nested"]
            self._newest = self._newest if sender.nested else sender
        elif fact["kind"] == "step":
            self._note_step(sender, fact, now)
        elif fact["kind"] == "metrics":
            self._note_metrics(sender, fact, now)
        elif fact["kind"] == "life":
            self.seen.move(now)
        elif fact["kind"] == "done":
            self.seen.done |= sender is self._leader
        elif fact["kind"] == "framework":
            self._note_trainer(sender, str(fact["name"]))
        elif fact["kind"] == "activity":
            sender.activity = fact["name"]
        elif fact["kind"] == "exception":
            self._note_death(sender, fact, now)

    def _note_trainer(self, sender: Sender, framework: str | None) -> None:
        live = {str(one.process.pid) for one in self.receiver.senders if one.process}
        known = {pid: name for pid, name in self.seen.trainers.items() if pid in live}
        if sender.process:
            pid = str(sender.process.pid)
            self.seen.trainers = {**known, pid: framework or known.get(pid)}

    def _note_step(self, sender: Sender, fact: facts.Step, now: float) -> None:
        seen, leader, step = self.seen, self._leader, int(fact["step"])
        trust = _TRUST.index(fact["counter"]) - _TRUST.index(seen.counter)
        if step and not sender.stepped:
            self._note_trainer(sender, None)
        if step:
            sender.stepped, sender.activity = True, None
            seen.steps_seen += 1
            seen.arrive(now)
        if leader and leader.closed_at is None and trust <= 0:
            lower_rank = (sender.rank or 0) < (leader.rank or 0)
            if trust < 0 or not (sender is leader or lower_rank):
                return
        elif leader and leader.closed_at and (sender.rank or 0) > (leader.rank or 0):
            return  # the last steps of a slower rank
        if trust or sender is not leader or step < (seen.step or 0):
            seen.marks = []
        self._leader, seen.counter, seen.done = sender, fact["counter"], False
        seen.step, seen.total = step, int(fact["total"] or 0) or None
        seen.steps_per_s = seen.measure(step, now) or seen.steps_per_s

    def _note_metrics(self, sender: Sender, fact: facts.Logged, now: float) -> None:
        seen = self.seen
        self._lowest_rank = min(self._lowest_rank, sender.rank or 0)
        if (sender.rank or 0) > self._lowest_rank:
            return
        step = seen.step if fact["step"] is None else int(fact["step"])
        for given, number in fact["values"].items():
            name, value = " ".join(self._clean(given).split()), float(number)
            is_loss = given == fact["loss"]
            if not (is_loss or has_room_for(name, seen.metrics)) or self._is_anothers(name, sender):
                continue
            self._reporters[name] = sender
            seen.metrics[name] = value if math.isfinite(value) else None
            if math.isfinite(value):
                self.curves.add(name, step, value)
            # Another name takes over when it comes twice in a row, as a later stage's does.
            if is_loss and (not seen.loss_name or name in (seen.loss_name, self._last_loss_name)):
                seen.loss_name = name
                seen.bad_losses = 0 if math.isfinite(value) else seen.bad_losses + 1
                seen.arrive(now)
            self._last_loss_name = name if is_loss else self._last_loss_name

    def _is_anothers(self, name: str, sender: Sender) -> bool:
        """Whether a training that runs beside this one reports the metric, and takes precedence."""
        other = self._reporters.get(name, sender)
        if other is sender or other.closed_at is not None or not other.stepped:
            return False
        return sender is not self._leader and (sender.rank or 0) >= (other.rank or 0)

    def _note_death(self, sender: Sender, fact: facts.Death, now: float) -> None:
        seen, thread = self.seen, fact["thread"] and self._clean(fact["thread"], 200)
        reader = LogAnalyzer(secrets=self._secrets)
        reader.trusts_restart_lines = False
        text = strip_controls(fact["traceback"]).rstrip()
        head, gap, tail = text.partition(LEFT_OUT)
        if gap:  # the hook knows no secrets, so its two cuts may lie within one
            text = mask_half(head, self._secrets) + gap + tail.partition("\n")[2]
        reader.feed(text + "\n")
        event = new_event(None, "", sender.rank, Moment(0, 0, now))
        if read := next((e for e in reader.errors.found if e["serial"]), None):
            event["id"], event["message"] = read["id"], read["message"]
        event["thread"], event["fatal"], event["serial"] = thread, True, -1
        kinds = [bool(death["event"]["thread"]) for death in seen.deaths]
        same_kind = [index for index, kind in enumerate(kinds) if kind == bool(thread)]
        if len(same_kind) >= (MAX_THREADS if thread else _MAX_ENDED_PROCESSES):
            index = next((i for i in same_kind if seen.deaths[i]["role"] != "job"), same_kind[-1])
            del seen.deaths[index], self._sources[index]
        role = self._first_role(sender, thread)
        seen.deaths.append({"event": event, "steps_before": seen.steps_seen, "role": role})
        self._sources.append(sender)

    def _first_role(self, sender: Sender, thread: str | None) -> Role:
        if not thread:
            return "helper" if sender.nested and sender.rank is None else "job"
        others = [one for one in self.receiver.senders if one is not sender]
        if not sender.nested and all(one.nested for one in others):
            return "job"
        return "helper" if sender.joined_late or self._is_training() else "unclear"

    def _clean(self, name: str, limit: int = _MAX_NAME_LENGTH) -> str:
        text = strip_controls(name)
        if len(name) >= limit:  # the hook may have cut it
            text = mask_half(text, self._secrets)
        return redact(text, self._secrets)[:limit].strip()


def _lacks_the_hook(process: Process) -> bool:
    files = process.open_files() if process.is_python else ()
    return bool(files) and not any(REPORT_NAME in file for file in files)
