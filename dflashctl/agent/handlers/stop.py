"""The host's half of `stop`: pick the runs, cancel their queued launches, and stop them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..common import requests
from ..common.errors import HostError, NotFound, UsageError
from ..common.messages import StopResult
from ..common.requests import StopRequest
from ..common.text import count, some
from ..health.judge import status_of
from ..launch.enqueue import cancel
from ..resume.lost import find_lost, give_up_lost
from ..store.context import Context, handles
from ..store.index import Index, Summary
from ..store.lookup import by_group_launch
from ..store.owners import is_anothers, respect_owners
from ..store.queue import QueuedLaunch, waiting_launches
from ..store.runs import Launch, Run, live_runs, runs_where
from ..store.tags import require_tags
from ..supervisor.stopping import stop_runs
from ..system.tmux import Tmux


@handles(requests.STOP)
def stop(context: Context, request: StopRequest) -> StopResult:
    workspace, tag, session = context.workspace, request.get("tag"), request.get("session")
    only_queued, everything = bool(request.get("queued")), bool(request.get("all"))
    tags = _check_names(context, tag, session)
    if launch := request.get("launch"):
        by_group_launch(workspace, launch)
    unnamed = not (tag or session or only_queued or everything)
    several = everything or bool(tag and tags != {tag})

    def named(one: Summary) -> bool:
        if launch:
            return bool(one.member and one.member["launch"] == launch)
        found = one.tag in tags if tag else everything or one.belongs(None, context.place["group"])
        return found and session in (None, one.session)

    def live() -> list[Run]:
        runs = [] if only_queued else live_runs(workspace)
        runs = [run for run in runs if named(run.summary())]
        if several:
            return runs
        return list(filter(Run.active, runs)) or runs[:1]  # or else an ended run's leftovers

    waiting = waiting_launches(workspace, named)
    runs, lost = live(), list[Launch]()
    if unnamed:
        _require_one(context, runs, waiting)
    if not launch and not (unnamed and (waiting or runs)):
        found = (one.launch for one in find_lost(workspace, []) if named(one.launch.summary()))
        lost = [one for one in found if isinstance(one, QueuedLaunch) or not only_queued]
    if consent := request.get("consent"):
        touched: dict[str, Sequence[Launch]] = {"stops": runs, "cancels": [*waiting, *lost]}
        respect_owners(context, touched, consent, "add --force to go on, or name your own --tag")
    if request.get("check_only"):
        return {"status": None, "stopped": False, "cancelled": [], "runs": []}
    with suppress(HostError, OSError):  # a stop itself needs no tmux
        Tmux(context.place, []).recover_sockets()
    # Or else the boot unit, which may be waiting for the GPUs, would undo this stop.
    give_up_lost(context, lost)
    # Cancel the queue first, or its next launch would replace the run that is being stopped.
    cancel(context, waiting)
    # A queued launch may have started meanwhile. A newer launch is none that was asked about.
    meant = {one.id for one in (*runs, *waiting, *lost)}
    runs = [
        run for run in live() if run.id in meant or not is_anothers(run, context.place.get("owner"))
    ]
    if not several:
        _require_one(context, runs, [])
    stop_runs(context, runs, request["timeout"])
    unstarted = [entry for entry in waiting if isinstance(entry.refreshed(), QueuedLaunch)]
    shown = (
        runs[0] if runs else unstarted[0] if unstarted else next(runs_where(workspace, named), None)
    )
    return {
        "status": status_of(shown) if shown else None,
        "stopped": bool(runs or unstarted),
        "cancelled": [entry.tag for entry in unstarted],
        "runs": [status_of(run) for run in runs],
    }


def _check_names(context: Context, tag: str | None, session: str | None) -> set[str]:
    """Return the tags meant. Refuse unknown names, or a typo would read as "already stopped"."""
    workspace, tags = context.workspace, []
    if tag:  # the index lacks a live run whose record was never readable
        tags = require_tags(workspace, [tag], (run.tag for run in live_runs(workspace)))
    if session:
        sessions = {one.session for one in Index.of(workspace).summaries.values()}
        if sessions and session not in sessions:
            raise NotFound(
                f"no run has used the session {session}",
                f"these sessions have runs: {some(sorted(sessions))}",
            )
    return set(tags)


def _require_one(context: Context, runs: Sequence[Launch], queued: Sequence[Launch]) -> None:
    if len(runs) + len(queued) < 2:
        return

    def name(run: Launch) -> str:
        whose = f", {run.owner}'s" if is_anothers(run, context.place.get("owner")) else ""
        return f"{run.tag} (session {run.session}{whose})"

    def listed(names: list[str], noun: str, state: str) -> str:
        verb = "is" if len(names) == 1 else "are"
        return f"{count(len(names), noun)} {verb} {state}: {some(names)}"

    parts = [listed(list(map(name, runs)), "run", "live")] if runs else []
    hint = "pick one with --tag or --session, or stop them all with --all"
    if queued:
        parts.append(listed([one.tag for one in queued], "launch", "queued"))
        hint = (
            "--tag stops one, --session a run and its queue, --queued just the queue, "
            "and --all everything"
        )
    raise UsageError("; ".join(parts), hint)
