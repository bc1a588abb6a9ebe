"""The smoke test: an ordinary run of the `smoke` command, in a scratch workspace."""

from __future__ import annotations

import copy
import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ..common import requests
from ..common.errors import DriverError, SmokeFailed
from ..common.files import unused_path
from ..common.messages import RunStatus
from ..common.requests import LaunchRequest, Smoke
from ..common.text import duration, some
from ..health.judge import Judge
from ..health.reporting import POLL, Reporter
from ..health.stacks import take_stacks
from ..launch.confirm import TAIL_LINES
from ..launch.free_gpus import taken_gpus, usable_gpus
from ..launch.scratch import Scratch, scratch_workspace
from ..launch.start import exclusive, plan_launch, replace_run
from ..launch.takeover import Takeover
from ..logs.search import Search
from ..store.context import Context, handles
from ..store.host_runs import runs_on_host
from ..store.releases import Releases
from ..store.runs import Run
from ..store.workspace import Workspace
from ..system.env_file import with_env_file
from ..system.environment import job_environment
from ..system.tmux import Tmux

# A longer turn of the wait means that the host was frozen, which is not the test's fault.
_LONGEST_TURN = 2.0


@handles(requests.SMOKE_IS_DUE)
def is_due(context: Context, request: LaunchRequest) -> bool:
    smoke = request["smoke"]
    return bool(smoke and not _pass_mark(context.workspace, request["release"], smoke).exists())


@handles(requests.SMOKE)
def smoke_test(context: Context, request: LaunchRequest) -> None:
    smoke, release = request["smoke"], request["release"]
    assert smoke, "the CLI asks only for a test that is due"
    Releases(context.workspace).hold(release, context)
    with scratch_workspace(context.workspace) as scratch:
        run = _start(context, scratch, request, smoke)
        status = _await_end(context, run, smoke["timeout"])
        if status["state"] != "succeeded":
            raise _failure(context, run, status, smoke)
    _note_pass(context.workspace, release, smoke)
    context.notice(f"the smoke test passed in {duration(status['seconds'] or 0)}")
    for found in status["findings"]:
        if found["id"] != "no-progress":
            context.notice(f"the smoke test had a warning: {found['message']}")


def _start(context: Context, scratch: Scratch, request: LaunchRequest, smoke: Smoke) -> Run:
    """Start the test. The locks are held until its supervisor has claimed its GPUs."""
    tmux, inside = Tmux(context.place, request["secrets"]), copy.copy(context)
    inside.workspace = scratch
    with exclusive(context, tmux, picking=True):
        gpus, where = _pick_gpus(context, tmux, request)
        context.notice(f"running the smoke test of release {request['release']}{where}")
        takeover = Takeover(inside, tmux, _as_a_launch(request, smoke, scratch, gpus))
        plan = plan_launch(inside, takeover)
        return replace_run(inside, tmux, takeover, plan, scratch.run_id)


def _pick_gpus(context: Context, tmux: Tmux, request: LaunchRequest) -> tuple[list[int], str]:
    """Return free GPUs, no more than the launch asks for, and the words that say which."""
    place, named = context.place, request["gpus"] or []
    env = job_environment(with_env_file(request, request["env_file"], place), None, place)
    try:
        usable = usable_gpus(place, {} if named else env)
    except DriverError as error:
        return [], f" with no GPU: {error.message}"
    taken = taken_gpus(usable, runs_on_host(context.workspace, tmux.panes()))
    free = [gpu["index"] for gpu in usable if gpu["index"] not in taken]
    free.sort(key=lambda index: index not in named)
    if gpus := sorted(free[: request["need_gpus"] or len(named) or None]):
        return gpus, f" on GPU{'s' if len(gpus) > 1 else ''} {','.join(map(str, gpus))}"
    holders = some(sorted({one.by for one in taken.values()}))
    return [], f" with no GPU, since all are taken by {holders}" if taken else ""


def _as_a_launch(
    request: LaunchRequest, smoke: Smoke, scratch: Scratch, gpus: list[int]
) -> LaunchRequest:
    """Return the test's own launch, which shares no tag, cache or `copy_to` with a real run."""
    test, cache = request.copy(), scratch.root / "cache"
    test["tag"], test["session"] = f"smoke-{request['release']}", f"smoke-{scratch.run_id[-8:]}"
    test["command"], test["args"], test["gpus"] = smoke["command"], [], gpus
    test["env"] = {
        **request["env"],
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": str(cache / "triton"),
    }
    test["policy"] = request["policy"].copy()
    test["policy"].update({"restarts": 0, "on_unhealthy": "stop", "notify": None})
    test["policy"].pop("link", None)
    test["copy_to"] = test["member"] = test["trial"] = test["job"] = None
    test["need_gpus"] = len(gpus) or None  # so that queued launches keep off them
    test["keep_cache"], test["fresh"], test["on_reboot"] = True, False, "lost"
    return test


def _await_end(context: Context, run: Run, timeout: float) -> RunStatus:
    """Return the run's status once it has ended, or at the timeout."""
    judge, reporter = Judge(run), Reporter(context)
    waited, looked = 0.0, time.monotonic()
    while run.supervisor() and waited < timeout:
        reporter.report(judge.status())
        context.pause(POLL)
        now = time.monotonic()
        waited, looked = waited + min(now - looked, _LONGEST_TURN), now
    return judge.status()


def _failure(context: Context, run: Run, status: RunStatus, smoke: Smoke) -> SmokeFailed:
    message = f"release {run.spec['release']} failed its smoke test"
    remedy = "correct it and deploy again"
    if run.supervisor() and not run.outcome():
        message += f", which did not end in {duration(smoke['timeout'])}"
        remedy = "shorten the test, raise `smoke_timeout`"
        status["stacks"] = take_stacks(run, context.place)["processes"]
    tail = Search(run.log).history(TAIL_LINES, True)
    logs = context.workspace.old_logs
    with suppress(OSError):
        logs.mkdir(exist_ok=True)
        kept = unused_path(logs, f"smoke.{time.strftime('%Y%m%d-%H%M%S')}", ".log")
        status["log"] = str(shutil.move(run.log(), kept))
        message += f"; its log is {kept}"
    status["run"] = status["session"] = status["dir"] = None  # these are about to be removed
    hint = f"no run was touched: {remedy}, or skip the test with --no-smoke"
    return SmokeFailed(message, hint, status, tail)


def _pass_mark(workspace: Workspace, release: str, smoke: Smoke) -> Path:
    """Return the empty file which says that this release has passed this command."""
    command = hashlib.sha256(os.fsencode(smoke["command"])).hexdigest()[:16]
    return workspace.private / "passed" / f"{release}.{command}"


def _note_pass(workspace: Workspace, release: str, smoke: Smoke) -> None:
    """Mark the release as passed, and forget those that have been pruned."""
    mark = _pass_mark(workspace, release, smoke)
    mark.parent.mkdir(exist_ok=True)
    mark.touch()
    for other in mark.parent.iterdir():
        if not Releases(workspace).manifest_path(other.stem).exists():
            other.unlink(missing_ok=True)
