"""Put lost launches back in the queue, from which the first of each session starts at once.

Each step leaves a state from which another `resume` finishes the work, and starts nothing twice.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import groupby

from ..common.errors import CheckFailed, DflashctlError, explained
from ..common.messages import Place
from ..common.requests import LaunchRequest, NotResumed
from ..common.text import some
from ..launch.enqueue import Queued, enqueue
from ..launch.start import plan_launch
from ..launch.takeover import Takeover
from ..store import unfinished
from ..store.context import Context
from ..store.index import new_run_ids
from ..store.queue import QueuedLaunch
from ..store.runs import Launch, Run
from ..system.env_file import with_env_file
from ..system.systemd import shutting_down
from ..system.tmux import Tmux
from .lost import Lost


def requeue(
    context: Context,
    tmux: Tmux,
    chosen: list[Lost],
    request_of: Callable[[Lost], LaunchRequest],
) -> tuple[list[QueuedLaunch], list[NotResumed]]:
    """Queue each launch that passes its checks. The caller holds the lock of launches."""
    if chosen and shutting_down():
        raise CheckFailed("the host is shutting down", "run this again once it is up")
    workspace = context.workspace
    for _, ticket, _ in chosen:
        if ticket:
            unfinished.save(workspace, {**ticket, "claimed": True})
    queued: list[QueuedLaunch] = []
    refused: list[NotResumed] = []
    held_up: dict[str, str] = {}  # for a session or a sweep, the tag that could not start in it
    for batch in _batches(chosen):
        first = batch[0].launch
        try:
            if ahead := held_up.get(line_of(first)):
                hint = f"resume {ahead} first, or only this one: dflashctl resume {first.tag}"
                raise CheckFailed(f"it comes after {ahead}, which was not resumed", hint)
            queued += _requeue(context, tmux, [(lost.launch, request_of(lost)) for lost in batch])
        except (DflashctlError, OSError) as raised:
            error = explained(raised, context.place["workspace"])
            held_up.setdefault(line_of(first), first.tag)
            for lost in batch:
                one = lost.launch
                refused.append(
                    NotResumed(run=one.id, tag=one.tag, reason=error.message, hint=error.hint)
                )
                if lost.ticket:
                    with suppress(OSError):
                        unfinished.save(workspace, {**lost.ticket, "claimed": False})
    return queued, refused


def line_of(one: Launch) -> str:
    """Name the line that a launch waits in: its session, or its sweep if it needs GPUs."""
    trial = one.spec.get("trial")
    return f"sweep {trial['sweep']}" if trial and one.spec.get("need_gpus") else one.session


def _batches(chosen: list[Lost]) -> list[list[Lost]]:
    """Group the launches by the worker that is to hold them. A sweep's trials share one."""

    def key(lost: Lost) -> object:
        one, trial = lost.launch, lost.launch.spec.get("trial")
        return (trial["sweep"], line_of(one), one.spec["release"]) if trial else one.id

    return [list(batch) for _, batch in groupby(chosen, key)]


def request_again(
    lost: Lost, laptop: LaunchRequest | None, place: Place, variables: dict[str, str] | None = None
) -> LaunchRequest:
    """Rebuild a launch's request, with fresh secrets from the laptop or from `env_file`."""
    one, spec = lost.launch, lost.launch.spec
    if one.member:
        raise CheckFailed(
            f"it is a part of the group {one.member['group']}, whose members start together",
            f"run: dflashctl resume -H {one.member['group']}",
        )
    if not spec["command"]:
        raise CheckFailed("its record is damaged", "launch it again, with its arguments")
    stored = lost.ticket["request"] if lost.ticket else laptop
    if not stored:
        raise CheckFailed("an earlier version launched it, and did not store its settings")
    request = stored.copy()
    request["release"], request["tag"], request["session"] = spec["release"], one.tag, one.session
    request["command"], request["args"] = spec["command"], spec["args"]
    request["job"], request["variables"] = spec.get("job"), spec.get("variables", {})
    own = request["variables"]
    request["env"] = request["env"] | {name: value or "" for name, value in own.items()}
    request["from_laptop"] = [name for name in request["from_laptop"] if name not in own]
    request["from_laptop"] += [name for name, value in own.items() if value is None]
    request["need_gpus"], request["trial"] = spec.get("need_gpus"), spec.get("trial")
    request["owner"] = one.owner
    request["gpus"] = None if request["need_gpus"] else spec["gpus"]
    request["after"], request["confirmed"] = True, []
    request["now"] = request["force"] = request["wait"] = False
    if isinstance(one, Run):
        request["fresh"] = False  # the outputs are what it continues from
        request["resumed"] = {"run": one.id, "step": None, "boots": 0}
    elif not lost.ticket and (run := one.record.get("resumes")):
        request["resumed"] = {"run": run, "step": None, "boots": 0}
    if laptop:
        fresh = {
            name: (variables or {} if name in own else laptop["env"]).get(name, "")
            for name in request["from_laptop"]
        }
        request["env"], request["secrets"] = {**request["env"], **fresh}, laptop["secrets"]
        request["env_file"], request["on_reboot"] = laptop["env_file"], laptop["on_reboot"]
    env = with_env_file(request, request["env_file"], place)["env"]
    if lacking := [name for name in request["from_laptop"] if not env.get(name)]:
        raise CheckFailed(
            f"it took {some(lacking)} from the laptop, and `env_file` has no such value",
            "set it on the laptop as it was then, or in `env_file`, and run: dflashctl resume",
        )
    return request


def _requeue(
    context: Context, tmux: Tmux, batch: list[tuple[Run | QueuedLaunch, LaunchRequest]]
) -> list[QueuedLaunch]:
    workspace, new_ids = context.workspace, new_run_ids(context.workspace)
    plan_launch(context, Takeover(context, tmux, batch[0][1]))  # the rest are checked in turn
    # A queued launch keeps its id, and so its turn.
    launches = [
        Queued(next(new_ids) if isinstance(one, Run) else one.id, request, (), one.gpu_ids or ())
        for one, request in batch
    ]
    # The new tickets are of this boot, so they stay claimed until a worker holds the launches.
    entries = enqueue(context, tmux, launches, resuming=True)
    for entry in entries:
        if ticket := unfinished.load(workspace, entry.id):
            unfinished.save(workspace, {**ticket, "claimed": False})
    unfinished.discard(workspace, *(one.id for one, _ in batch if isinstance(one, Run)))
    return entries
