"""Whose runs and tags a command would touch, and what `protect_runs` makes of that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..common.errors import NeedsConfirmation
from ..common.files import read_record
from ..common.requests import Consent
from ..common.text import some
from . import formats
from .context import Context
from .queue import waiting_launches
from .runs import Launch, Run
from .tags import latest_runs
from .workspace import Workspace


def respect_owners(
    context: Context, touched: Mapping[str, Iterable[Launch]], consent: Consent, hint: str
) -> None:
    """Name the other people whose launches a command touches or, with `protect_runs`, ask first.

    `touched` maps what the command does, such as "stops", to the launches that it does this to.
    """
    parts, owners = [], set[str]()
    for action, launches in touched.items():
        tags: dict[str, dict[str, None]] = {}
        for one in launches:
            if one.owner and is_anothers(one, context.place.get("owner")):
                tags.setdefault(one.owner, {})[one.tag] = None
        parts += [f"{action} {_belonging(list(names), owner)}" for owner, names in tags.items()]
        owners |= tags.keys()
    if not owners:
        return
    # The question names no run, so an answer holds while a queue moves on.
    message, question = f"this {', and '.join(parts)}", f"owners {sorted(owners)}"
    if question in consent["confirmed"]:
        return
    if context.place.get("protect_runs") and not consent["force"]:
        error = NeedsConfirmation(message, question)
        error.hint = hint
        raise error
    say_once(context, message)


def is_anothers(one: Launch, owner: str | None) -> bool:
    """Whether someone else launched it. A launch of 0.2.0 has no owner, and is everyone's."""
    return bool(owner and one.owner and one.owner != owner)


def tag_holders(workspace: Workspace, tags: Sequence[str]) -> list[Launch]:
    """Return the latest run of each tag that has a folder, and the tags' queued launches."""
    wanted = set(tags)
    runs = latest_runs(workspace, (tag for tag in tags if workspace.tag_folder(tag).exists()))
    return [*runs.values(), *waiting_launches(workspace, lambda one: one.tag in wanted)]


def stopped_by(run: Run) -> str | None:
    """Return who stopped or replaced a run, if a command did."""
    record = read_record(run.folder / "stop.json", shape=formats.STOP)
    return record["by"] if record else None


def say_once(context: Context, text: str) -> None:
    """Give a notice once on a connection, though a request is checked and then sent again."""
    if text not in (said := context.kept.setdefault("said", set())):
        said.add(text)
        context.notice(text)


def _belonging(tags: list[str], owner: str) -> str:
    return f"{some(tags)}, which {'belongs' if len(tags) == 1 else 'belong'} to {owner}"
