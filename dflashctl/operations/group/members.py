"""Run the same work on all members of a group at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from dflashctl.agent.common.errors import DflashctlError
from dflashctl.host.connection import Host
from dflashctl.host.transport import MAY_PROMPT
from dflashctl.operations.background import Background

T = TypeVar("T")


@dataclass(frozen=True)
class Answer(Generic[T]):
    """One member's result, or its error."""

    host: str
    result: T | None
    error: DflashctlError | None

    def report(self, keys: Callable[[Any], Mapping[str, object]] = dict) -> dict[str, Any]:
        """Return this answer as an entry of the JSON's `members`."""
        if self.error:
            return {"host": self.host, "error": self.error.message, "hint": self.error.hint}
        return {"host": self.host, **keys(self.result)}


def each(hosts: Sequence[Host], work: Callable[[Host], T]) -> list[Answer[T]]:
    """Run `work` on every host, each on its own thread, and return all the answers."""
    threads = [Background(partial(answer, host, work)) for host in hosts]
    return [thread.result() for thread in threads]


def everywhere(hosts: Sequence[Host], work: Callable[[Host], T], then: str = "") -> list[T]:
    return results(each(hosts, work), then)


def answer(host: Host, work: Callable[[Host], T]) -> Answer[T]:
    MAY_PROMPT.set(False)  # several prompts at once cannot be told apart
    try:
        return Answer(host.config.name, work(host), None)
    except DflashctlError as error:
        return Answer(host.config.name, None, error)


def results(answers: Sequence[Answer[T]], then: str = "") -> list[T]:
    """Return the results, or raise one error for all failures. `then` is added to its hint."""
    failed = [(one.host, one.error) for one in answers if one.error]
    if not failed:
        return [one.result for one in answers]  # type: ignore[misc]
    error = failed[0][1]
    error.message = "\n".join(f"{host}: {its.message}" for host, its in failed)
    error.hint = "\n".join(filter(None, [error.hint, then]))
    error.args = (error.message,)
    raise error


def with_members(combined: T, hosts: Sequence[Host], done: Sequence[Mapping[str, object]]) -> T:
    """Add each member's own result, under `members`, to the result of the whole group."""
    members = [{"host": host.config.name, **one} for host, one in zip(hosts, done, strict=True)]
    return {**combined, "members": members}  # type: ignore[dict-item, return-value]
