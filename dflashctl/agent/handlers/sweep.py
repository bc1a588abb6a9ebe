"""The host's half of `sweep`: check every trial, and then queue them all."""

from __future__ import annotations

import os

from ..common import requests
from ..common.errors import CheckFailed
from ..common.requests import LaunchRequest
from ..common.text import count, some
from ..launch.enqueue import Queued, enqueue, with_own_session
from ..launch.import_check import warn_of_imports
from ..launch.others import mind_others
from ..launch.preflight import Plan, check_arguments
from ..launch.start import exclusive, plan_launch
from ..launch.takeover import Takeover
from ..launch.writable import check_records_and_log, check_tag_folder
from ..resume.prepare import prepare_for_a_reboot
from ..store.context import Context, handles
from ..store.index import new_run_ids
from ..store.owners import say_once
from ..store.queue import waiting_launches
from ..store.runs import Launch, Run, live_runs, runs_where
from ..system.paths import require_space
from ..system.tmux import Tmux


@handles(requests.CHECK_SWEEP)
def check_sweep(context: Context, trials: list[LaunchRequest]) -> None:
    tmux = Tmux(context.place, trials[0]["secrets"])
    with exclusive(context, tmux):
        _check(context, tmux, trials)


@handles(requests.SWEEP)
def sweep(context: Context, trials: list[LaunchRequest]) -> list[str]:
    first = trials[0]
    tmux = Tmux(context.place, first["secrets"], context.notice)
    with exclusive(context, tmux):
        warn_of_imports(context, first, _check(context, tmux, trials))
        prepare_for_a_reboot(context, first)
        context.pause(0)  # the last moment at which Ctrl-C leaves everything as it was
        launches = list(map(Queued, new_run_ids(context.workspace), map(with_own_session, trials)))
        entries = enqueue(context, tmux, launches)
    return [entry.id for entry in entries]


def _check(context: Context, tmux: Tmux, trials: list[LaunchRequest]) -> Plan:
    first, tags = trials[0], [trial["tag"] for trial in trials]
    _require_idle_tags(context, {*tags})
    plan = plan_launch(context, Takeover(context, tmux, with_own_session(first)))
    mind_others(context, first, tags)
    _check_trials(context, trials, plan)
    return plan


def _require_idle_tags(context: Context, tags: set[str]) -> None:
    workspace = context.workspace
    # The queue is read first, since a queued launch may become a run meanwhile.
    busy: list[Launch] = [*waiting_launches(workspace, lambda one: one.tag in tags)]
    busy += [run for run in live_runs(workspace) if run.tag in tags and run.active()]
    if busy:
        raise CheckFailed(
            f"the sweep has tags that are live or queued: {some([one.tag for one in busy])}",
            "wait for them or stop them, or give the sweep another --tag",
        )


def _check_trials(context: Context, trials: list[LaunchRequest], plan: Plan) -> None:
    """Check what differs between trials. `plan` is the first one's, which passed every check."""
    workspace, fresh = context.workspace, trials[0]["fresh"]
    for trial in trials:
        check_arguments(trial, plan.env)
    used = {
        trial["tag"]: trial
        for trial in trials
        if any(
            map(os.path.lexists, (workspace.tag_folder(trial["tag"]), workspace.log(trial["tag"])))
        )
    }
    for tag in used:
        check_tag_folder(context, workspace.tag_folder(tag), plan.files, plan.links, fresh)
        check_records_and_log(context, tag)
    size = sum(entry["size"] for entry in plan.files.values())
    require_space(workspace.tags, size * (len(trials) - len(used)))
    if used and not fresh:
        _require_the_same_values(context, used)
        say_once(
            context,
            f"{count(len(used), 'trial')} ran before, and will start from the earlier outputs: "
            f"{some(list(used))} (--fresh moves them aside)",
        )


def _require_the_same_values(context: Context, used: dict[str, LaunchRequest]) -> None:
    """Keep a trial from continuing the checkpoint of another, as numbered tags would let it."""
    latest: dict[str, Run] = {}
    for run in runs_where(context.workspace, lambda one: one.tag in used):
        if run.spec.get("trial"):
            latest.setdefault(run.tag, run)
    if others := [tag for tag, run in latest.items() if run.spec["trial"] != used[tag]["trial"]]:
        raise CheckFailed(
            f"an earlier sweep left the outputs of other values under {some(sorted(others))}",
            "give the sweep another --tag, or add --fresh to move them aside",
        )
