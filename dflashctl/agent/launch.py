"""The host's half of `launch`: from stopping the old run to confirming the new one."""

from __future__ import annotations

import hashlib
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import caches, handoff
from .checkout import Checkout
from .context import Context
from .errors import HostError, UsageError
from .locks import locked
from .logs.search import Search
from .messages import BAD_STATES, LaunchDefaults, LaunchRequest, LaunchResult, RunQuery, RunStatus
from .preflight import Plan, check_ready
from .processes import Process, boot_id
from .runs import Run, RunRecord, history, new_run_id
from .sessions import Takeover
from .status import Judge
from .storage import replacing, unused_path
from .text import some
from .tmux import Tmux
from .watch import POLL, Reporter, settled
from .workspace import Workspace

# A command that is still alive after this long has started.
_CONFIRM_SECONDS = 1.5
_TAIL_LINES = 15


def launch(context: Context, request: LaunchRequest) -> LaunchResult:
    context.secrets = request["secrets"]
    tmux = Tmux(context.place, request["secrets"])
    with _exclusive(context, tmux):
        takeover = Takeover(context, tmux, request)
        plan = check_ready(context, request, takeover.staying)
        takeover.check()
        archive = _store_agent(context.workspace)
        context.pause(0)  # the last moment at which Ctrl-C leaves everything as it was
        takeover.stop()
        _check_out(context, request, plan)
        if not request["keep_cache"]:
            caches.clear(context, plan.caches, takeover.staying)
        _keep_old_log(context, request["tag"])
        run = _start(context, tmux, archive, request, plan)
    status = _confirm(context, run, request["wait"])
    kinds = {finding["id"] for finding in status["findings"]}
    failed = status["state"] in BAD_STATES or bool(kinds & {"interrupted", "restarted"})
    tail = Search(run.log).history(_TAIL_LINES, True) if failed or "exception" in kinds else []
    return {"status": status, "failed": failed, "tail": tail}


def launch_defaults(context: Context, query: RunQuery) -> LaunchDefaults | None:
    """The place of the run that is being repeated: the latest, or the live one of a named tag."""
    run = next(history(context.workspace, query["tag"]), None)
    if not run and not query["tag"]:
        raise UsageError("the first launch needs a tag", "such as: dflashctl launch --tag first")
    if not run or (query["tag"] and not run.alive()):
        return None
    return {"tag": run.tag, "session": run.session, "gpus": run.record["gpus"]}


@contextmanager
def _exclusive(context: Context, tmux: Tmux) -> Iterator[None]:
    """One launch at a time in a workspace, and on a tmux server, which workspaces share."""

    def waiting() -> None:
        context.notice("waiting for another launch on this host to finish")

    with locked(context.workspace.records, waiting), locked(tmux.socket_folder(), waiting):
        yield


def _store_agent(workspace: Workspace) -> Path:
    """Keep the archive that this agent runs from, under its hash, and beside it the job's hook."""
    data = Path(sys.path[0]).read_bytes()
    archive = workspace.agents / f"{hashlib.sha256(data).hexdigest()[:16]}.pyz"
    hook = pkgutil.get_data(__package__, "hook.py") or b""
    for path, content in ((archive, data), (archive.with_suffix("") / "sitecustomize.py", hook)):
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content)
    return archive


def _check_out(context: Context, request: LaunchRequest, plan: Plan) -> None:
    checkout = Checkout(context, plan.folder)
    if outputs := checkout.outputs():
        if request["fresh"]:
            context.notice(
                f"moved the earlier outputs ({some(outputs)}) to {checkout.move_aside()}"
            )
        else:
            context.notice(
                f"{request['tag']} keeps its earlier outputs: {some(outputs)} "
                "(--fresh moves them aside)"
            )
    checkout.mirror(plan.files, plan.links)
    if plan.copy_to:
        Checkout(context, plan.copy_to).overlay(plan.files)


def _keep_old_log(context: Context, tag: str) -> None:
    workspace = context.workspace
    log = workspace.log(tag)
    workspace.old_logs.mkdir(exist_ok=True)
    kept = unused_path(workspace.old_logs, f"{log.stem}.{time.strftime('%Y%m%d-%H%M%S')}", ".log")
    if log.exists():
        # Under both names until the record is saved, so a `watch` never finds it missing.
        try:
            os.link(log.resolve(), kept)
        except OSError:
            shutil.move(log, kept)
        context.notice(f"kept the earlier log as {kept}")
    previous = next(history(workspace, tag), None)
    if previous and not previous.record["old_log"]:
        previous.record["old_log"] = kept.name
        previous.save()
    log.unlink(missing_ok=True)


def _start(context: Context, tmux: Tmux, archive: Path, request: LaunchRequest, plan: Plan) -> Run:
    run_id = new_run_id(context.workspace)
    argv = [sys.executable, "-I", "-S", "-B", "-X", "utf8", str(archive), "supervise", run_id]
    hook = str(archive.with_suffix(""))
    job: handoff.Job = {
        "argv": plan.argv,
        "env": plan.env,
        "secrets": request["secrets"],
        "stop_timeout": request["stop_timeout"],
        "policy": request["policy"],
        "place": context.place,
        # PYTHONPATH cannot name a folder with a colon in it.
        "hook": hook if request["policy"]["python_hook"] and ":" not in hook else None,
    }
    failure = HostError(
        "the supervisor did not start in tmux",
        "check that `tmux new` works on the host, and launch again",
    )
    with handoff.listening(run_id) as listener:
        supervisor = Process.find(tmux.new_session(request["session"], argv))
        if not supervisor:
            raise failure
        try:
            with handoff.accept(listener, supervisor.pid) as channel:
                run = Run(context.workspace, _record(run_id, request, plan, supervisor))
                run.save()
                run.reserve_outcome()
                channel.send(job)
                channel.receive()
        except (EOFError, ConnectionError, handoff.Timeout):
            raise failure from None
    return run


def _record(run_id: str, request: LaunchRequest, plan: Plan, supervisor: Process) -> RunRecord:
    return {
        "id": run_id,
        "tag": request["tag"],
        "session": request["session"],
        "release": request["release"],
        "command": request["command"],
        "args": request["args"],
        "python": str(plan.python),
        "gpus": request["gpus"],
        "copy_to": str(plan.copy_to) if plan.copy_to else None,
        # Not the default cache: its path may come from the laptop's environment.
        "clear": [] if request["clear"] is None else list(map(str, plan.caches)),
        "started": time.time(),
        "supervisor": {"pid": supervisor.pid, "started": supervisor.started, "boot": boot_id()},
        "old_log": None,
        "stall_after": request["policy"]["stall_after"],
        "progress_pattern": request["policy"]["progress_pattern"],
    }


def _confirm(context: Context, run: Run, wait: bool) -> RunStatus:
    judge, reporter = Judge(run), Reporter(context)
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while True:
        status = settled(context, judge)
        progressed = judge.health.pace.first_progress is not None
        if status["state"] != "running" or (
            time.monotonic() > deadline and (progressed or not wait)
        ):
            return status
        reporter.report(status)
        context.pause(POLL)
