"""Put a checked launch in place: the tag's folder, the caches, the log, and the supervisor."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import sys
import time
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..common.errors import HostError
from ..common.files import replacing, unused_path
from ..common.messages import Place
from ..common.placeholders import with_secrets
from ..common.protocol import Channel
from ..common.requests import LaunchRequest
from ..common.text import some
from ..health.removal import finish_removals
from ..hook.sitecustomize import PACKAGE as HOOK_PACKAGE
from ..store import unfinished
from ..store.checkout import Checkout
from ..store.context import Context
from ..store.index import Index
from ..store.queue import QueuedLaunch, load_launch
from ..store.runs import Run, RunRecord, history, record_start_order, run_spec
from ..store.workspace import Workspace
from ..supervisor import handoff
from ..system.env_file import with_env_file
from ..system.locks import locked, shared
from ..system.nvidia import read_gpus
from ..system.paths import host_path
from ..system.processes import Process
from ..system.tmux import Tmux
from .caches import clear_caches
from .preflight import Plan, check_ready
from .takeover import Takeover

_HOST = Path("/proc")  # every user can open it, and each container has its own


@contextmanager
def exclusive(context: Context, tmux: Tmux, picking: bool = False) -> Iterator[None]:
    """Allow one launch at a time in a workspace, and on the tmux server that workspaces share.

    While a launch is `picking` free GPUs, no other user of the host launches either.
    """

    def waiting() -> None:
        context.notice("waiting for another launch on this host to finish")

    workspace = context.workspace
    with locked(workspace.records, waiting), locked(tmux.socket_folder(), waiting):  # noqa: SIM117
        with locked(_HOST, waiting) if picking else shared(_HOST):
            with shared(workspace.objects):  # keeps the release from being pruned
                yield


def plan_launch(context: Context, takeover: Takeover) -> Plan:
    """Check the launch, with the variables that `env_file` has now."""
    request = takeover.request
    request = with_env_file(request, request["env_file"], context.place)
    return check_ready(context, with_secrets(request), takeover.staying)


def forget_lost(workspace: Workspace, tags: Collection[str], new: Collection[str]) -> None:
    """Keep `resume` from starting what these tags have lost, since `new` takes its place."""
    index = Index.of(workspace)
    older = [*{*unfinished.ids(workspace)}.difference(new)]
    for run_id in list(index.where(older, lambda one: one.tag in tags)):
        one = load_launch(workspace, run_id)
        holder = one.supervisor() if isinstance(one, Run) else one and one.waiting()
        if one and one.tag in tags and not holder:
            unfinished.discard(workspace, run_id)


def gpus_to_await(request: LaunchRequest, place: Place) -> int:
    """Return how many GPUs the host must have again before it resumes this launch at boot."""
    return count_gpus(place) if request["on_reboot"] == "resume" else 0


def count_gpus(place: Place) -> int:
    with suppress(HostError):
        return sum(not gpu["fault"] for gpu in read_gpus(place))
    return 0


def replace_run(context: Context, tmux: Tmux, takeover: Takeover, plan: Plan, run_id: str) -> Run:
    request = takeover.request
    archive = store_agent(context.workspace)
    context.pause(0)  # the last moment at which Ctrl-C leaves everything as it was
    takeover.stop()
    finish_removals(context, request["tag"])
    _check_out(context, request, plan)
    if not request["keep_cache"]:
        clear_caches(context, plan.caches, takeover.staying)
    _keep_old_log(context, request["tag"])
    job = _job(context, archive, request, plan)
    workspace, place = context.workspace, context.place
    if not QueuedLaunch.load(workspace, run_id) and not request["resumed"]:
        forget_lost(workspace, [request["tag"]], ())
    unfinished.issue(workspace, {run_id: request}, place, gpus_to_await(request, place))
    with in_tmux(tmux, request["session"], archive, "supervise", run_id) as (supervisor, channel):
        record_start_order(context.workspace, run_id)
        run = Run(context.workspace, _record(run_id, request, plan, supervisor))
        run.save()
        run.reserve_outcome()
        channel.send(job)
        channel.receive()
    return run


@contextmanager
def in_tmux(
    tmux: Tmux, session: str, archive: Path, mode: str, run_id: str
) -> Iterator[tuple[Process, Channel]]:
    """Start a supervisor or a queue worker in a new session, and yield a channel to it."""
    argv = [sys.executable, "-I", "-S", "-B", "-X", "utf8", str(archive), mode, run_id]
    failure = HostError(
        "the supervisor did not start in tmux",
        "check that `tmux new` works on the host, and launch again",
    )
    with handoff.listening(run_id) as listener:
        process = Process.find(tmux.new_session(session, argv))
        if not process:
            raise failure
        try:
            with handoff.accept(listener, process.pid) as channel:
                yield process, channel
        except (EOFError, ConnectionError, handoff.Timeout):
            raise failure from None


def store_agent(workspace: Workspace) -> Path:
    """Store this agent's archive under its hash, with the job's hook beside it."""
    data = Path(sys.path[0]).read_bytes()
    archive = workspace.agents / f"{hashlib.sha256(data).hexdigest()[:16]}.pyz"
    hook = {archive.with_suffix("") / name: content for name, content in hook_files(data).items()}
    for path, content in {archive: data, **hook}.items():
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content)
    return archive


def hook_files(agent: bytes) -> dict[str, bytes]:
    """Return the files in the agent's archive that go in the folder on the job's PYTHONPATH."""
    files = {}
    with zipfile.ZipFile(io.BytesIO(agent)) as archive:
        for member in archive.namelist():
            folder, _, name = member.partition("/")[2].partition("/")
            if folder == "hook":
                path = name if name == "sitecustomize.py" else f"{HOOK_PACKAGE}/{name}"
                files[path] = archive.read(member)
    return files


def _check_out(context: Context, request: LaunchRequest, plan: Plan) -> None:
    checkout = Checkout(context, plan.folder)
    if request["fresh"]:
        checkout.start_afresh(plan.links)
    elif outputs := checkout.outputs():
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
        # Keep both names until the record is saved, so that `watch` never finds the log missing.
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


def _job(context: Context, archive: Path, request: LaunchRequest, plan: Plan) -> handoff.Job:
    hook, name = str(archive.with_suffix("")), request["env_file"]
    return {
        "argv": plan.argv,
        "env": plan.env,
        "env_file": str(host_path(name, context.place)) if name else None,
        "secrets": with_env_file(request, name, context.place)["secrets"],
        "stop_timeout": request["stop_timeout"],
        "policy": request["policy"],
        "place": context.place,
        # PYTHONPATH cannot name a folder with a colon in it.
        "hook": hook if request["policy"]["python_hook"] and ":" not in hook else None,
    }


def _record(run_id: str, request: LaunchRequest, plan: Plan, supervisor: Process) -> RunRecord:
    return {
        **run_spec(run_id, request),
        "python": str(plan.python),
        "copy_to": str(plan.copy_to) if plan.copy_to else None,
        # The default cache is not recorded, since its path may contain a secret.
        "clear": [] if request["clear"] is None else [str(c.folder) for c in plan.caches],
        "started": time.time(),
        "clock_offset": time.time() - time.monotonic(),
        "supervisor": supervisor.identity(),
        "old_log": None,
        "gpu_ids": plan.gpu_ids,
        "resumes": request["resumed"]["run"] if request["resumed"] else None,
        "stall_after": request["policy"]["stall_after"],
        "progress_pattern": request["policy"]["progress_pattern"],
    }
