"""What a launch has to do with other people: their runs, their tags and their code."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.requests import LaunchRequest
from ..common.text import some
from ..store.context import Context
from ..store.host_runs import is_in
from ..store.owners import respect_owners, say_once, tag_holders
from ..store.releases import Releases
from ..store.runs import Launch, Run


def mind_others(
    context: Context, request: LaunchRequest, tags: Sequence[str], leaving: Sequence[Run] = ()
) -> None:
    """Say whose code a launch runs, and name or ask about the other people's runs and tags.

    Call this as a launch is made or queued, since nobody can be asked when its turn comes.
    `leaving` are the runs that it stops. `Takeover` always asks about another workspace's.
    """
    workspace = context.workspace
    releases, release = Releases(workspace, context.place), request["release"]
    latest, current = releases.latest(), releases.current()
    if authors := releases.other_authors(release):
        say_once(context, f"release {release} has the code of {some(authors)}")
    elif latest and current and current.release == release != latest.release:
        say_once(context, f"that is your own release; {latest.by} has made {latest.release} since")
    stopped = {run.tag: run for run in leaving if is_in(workspace, run) and run.active()}
    reused = [one for one in tag_holders(workspace, tags) if one.tag not in stopped]
    touched: dict[str, Sequence[Launch]] = {
        "stops": list(stopped.values()),
        "takes over the folder of": reused,
    }
    hint = "add --force to go on, or use a --tag and a --session of your own"
    respect_owners(context, touched, request, hint)
