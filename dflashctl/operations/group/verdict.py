"""Combine the members' verdicts into one, which blames the member that failed first."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from dflashctl.agent.common.errors import HostError, UsageError
from dflashctl.agent.common.messages import Finding, RunStatus, State
from dflashctl.agent.common.requests import STATUS, Request, Which
from dflashctl.agent.logs.failures import Failure, as_warning, errors_in, failure_of, finding
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import Answer, each, everywhere, results

# The first of these that any member is in is the state of the group.
_WORST_FIRST: list[State] = [
    *("failed", "lost", "degraded", "stalled"),
    *("queued", "running", "stopped", "succeeded"),
]
# When a member reports only a lost peer, wait this long for the cause to show on another.
ROOT_CAUSE_TIMEOUT = 15.0


class Blame(TypedDict):
    host: str
    rank: int | None


class GroupStatus(RunStatus):
    """A group's status. The inherited keys are the blamed member's, or else the first one's."""

    blamed: Blame | None
    members: list[dict[str, Any]]


class Verdicts:
    """The members' latest statuses, with the offset of each one's clock from the laptop's."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._names = [host.config.name for host in hosts]
        self.answers: dict[str, Answer[RunStatus]] = {}
        self._leads: dict[str, float] = {}
        self._outages = threading.Lock()

    def note(self, host: str, status: RunStatus) -> RunStatus:
        """Record a member's status. Call this on arrival, since it measures the clock offset."""
        self._leads[host] = status["clock"] - time.time()
        self.answers[host] = Answer(host, status, None)
        return status

    def note_outage(self, host: str, error: HostError) -> None:
        """Replace a member's status with an error, unless it is the last status left to show."""
        with self._outages:
            if any(one.result for name, one in [*self.answers.items()] if name != host):
                self.answers[host] = Answer(host, None, error)

    def combined(self) -> GroupStatus:
        answers = [self.answers[name] for name in self._names if name in self.answers]
        known = {one.host: one.result for one in answers if one.result}
        if not known:
            results(answers)
        failing = {name: status for name, status in known.items() if errors_in(status["findings"])}
        blamed = self._blame(known, failing) if failing else None
        leader = known.get(blamed or "") or next(iter((failing or known).values()))
        found = [
            {**one, "host": answer.host}
            for answer in sorted(answers, key=lambda answer: answer.host != blamed)
            for one in _findings_of(answer, answer.host == blamed)
        ]
        launches = {(s["member"] or {"launch": None})["launch"] for s in known.values()}
        if len(launches) > 1:
            tags = ", ".join(f"{name} {status['tag']}" for name, status in known.items())
            found.append({**finding("runs-differ", f"these are not one run: {tags}"), "host": None})
        states = {status["state"] for status in known.values()}
        if len(launches) == 1 and {"stopped", "running"} <= states:
            message = "it was stopped on some members, and still runs on others"
            found.append({**finding("runs-differ", message, "stop the group"), "host": None})
        ranks = errors_in(failing[blamed]["findings"])[0]["ranks"] if blamed in failing else []
        return {
            **leader,
            "state": next((state for state in _WORST_FIRST if state in states), None),
            "restarts": max(status["restarts"] for status in known.values()),
            "findings": found,  # type: ignore[typeddict-item]
            "blamed": {"host": blamed, "rank": ranks[0] if ranks else None} if blamed else None,
            "members": [one.report() for one in answers],
        }

    def _blame(self, known: dict[str, RunStatus], failing: dict[str, RunStatus]) -> str | None:
        """Return the first member with its own error, or else one that is gone or hung."""

        def when(name: str) -> float:
            failed_at = failing[name]["failed_at"]
            return math.inf if failed_at is None else failed_at - self._leads[name]

        def having(wanted: Callable[[Failure], bool]) -> list[str]:
            first = {name: errors_in(status["findings"])[0] for name, status in failing.items()}
            return sorted((name for name in first if wanted(failure_of(first[name]))), key=when)

        suspects = [
            *having(lambda kind: not kind.from_peer and kind.id not in ("stalled", "lost")),
            *having(lambda kind: kind.id == "lost"),
            *(name for name, one in self.answers.items() if isinstance(one.error, HostError)),
            *(name for name, status in known.items() if status["state"] == "stopped"),
        ]
        if suspects:
            return suspects[0]
        # All ranks stall with a hung one. It stands out only once the others have timed out.
        waiting = having(lambda kind: kind.from_peer)
        others = [name for name in known if name not in waiting]
        return others[0] if len(others) == 1 else None


def is_settled(status: GroupStatus) -> bool:
    """Whether the first error is a root cause, so that later reports cannot move the blame."""
    errors = errors_in(status["findings"])
    return not errors or not failure_of(errors[0]).from_peer


def survey(hosts: Sequence[Host], ask: Callable[[Host], RunStatus]) -> GroupStatus:
    verdicts = Verdicts(hosts)
    answers = each(hosts, lambda host: verdicts.note(host.config.name, ask(host)))
    verdicts.answers = {one.host: one for one in answers}
    return verdicts.combined()


def on_all_members(hosts: Sequence[Host], which: Which) -> Which:
    """Name a run so that every member finds its part. A run's number is the first member's."""
    if not isinstance(which, dict):
        return which
    [status] = everywhere(hosts[:1], lambda host: host.request(STATUS, which))
    if not status["member"]:
        name = hosts[0].config.name
        raise UsageError(f"run {which['run']} of {name} is not a group's", f"add -H {name}")
    return {"run": status["member"]["launch"]}


def group_status(
    hosts: Sequence[Host], request: Request[Which, RunStatus], which: Which
) -> GroupStatus:
    """Ask all members. If some have moved on to a queued run, use the first member's tag."""
    which = on_all_members(hosts, which)
    found = survey(hosts, lambda host: host.request(request, which))
    tags = [member["tag"] for member in found["members"] if "tag" in member]
    return group_status(hosts, request, tags[0]) if len(set(tags)) > 1 else found


def _findings_of(answer: Answer[RunStatus], blamed: bool) -> list[Finding]:
    if answer.error and not isinstance(answer.error, HostError):
        return [finding("runs-differ", answer.error.message)]
    if answer.error:
        found = finding("unreachable", answer.error.message, answer.error.hint)
        return [found if blamed else as_warning(found)]
    return answer.result["findings"] if answer.result else []
