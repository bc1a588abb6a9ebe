"""The host's half of `status` and `logs`, and what `launch` asks about earlier runs."""

from __future__ import annotations

from ..common import requests
from ..common.errors import NotFound, UsageError
from ..common.messages import RunSpec, RunStatus
from ..common.placeholders import without_secrets
from ..common.requests import Earlier, LaunchStatus, Log, Which
from ..health.judge import Judge, status_of
from ..logs.reader import masked_bytes
from ..store.context import Context, handles
from ..store.lookup import (
    by_group_launch,
    by_name,
    chosen,
    last_launches,
    latest_run,
)
from ..store.runs import Run
from ..store.tag_files import require_not_removed


@handles(requests.STATUS)
def status(context: Context, which: Which) -> RunStatus:
    return status_of(chosen(context, which))


@handles(requests.LOGS)
def logs(context: Context, which: Which) -> Log:
    one = chosen(context, which)
    if not isinstance(one, Run) and not isinstance(which, dict):
        one = latest_run(context, which) or one
    if not isinstance(one, Run):
        hint = f"see why with: dflashctl status --run {one.number}"
        raise NotFound(f"run {one.number} of {one.tag} has not started, so it has no log", hint)
    require_not_removed(one, "log")
    path = one.log()
    if not path.is_file():
        hint = f"its record stays: dflashctl status --run {one.number}"
        raise NotFound(f"the log of run {one.number}, {path}, is gone", hint)
    with path.open("rb") as file:
        for piece in masked_bytes(file):
            context.channel.send(piece)
    return {"run": one.id, "tag": one.tag, "log": str(path)}


@handles(requests.EARLIER)
def earlier(context: Context, tag: str | None) -> Earlier:
    run = latest_run(context, tag)
    if run and not run.session:  # its record is damaged
        run = None
    if not (tag := run.tag if run else tag):
        raise UsageError("the first launch needs a tag", "such as: dflashctl launch --tag first")
    return {
        "run": without_secrets(run.spec) if run else None,
        "live": bool(run and run.active()),
        "launches": [without_secrets(one.spec) for one in last_launches(context.workspace, tag)],
    }


@handles(requests.PAST_RUN)
def past_run(context: Context, name: str) -> RunSpec:
    return without_secrets(by_name(context.workspace, name).spec)  # an older record may hold one


@handles(requests.LAUNCH_STATUS)
def launch_status(context: Context, launch: str) -> LaunchStatus:
    one = by_group_launch(context.workspace, launch)
    if not isinstance(one, Run):
        return {"status": status_of(one), "progressed": False}
    judge = Judge(one)
    return {"status": judge.status(), "progressed": judge.evidence.progressed}
