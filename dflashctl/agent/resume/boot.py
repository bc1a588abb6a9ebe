"""What the systemd unit runs: resume lost launches at boot, and let jobs save at a shutdown."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..common.errors import CheckFailed, DflashctlError, HostError, ProbeFailed, explained
from ..common.messages import Place
from ..common.protocol import Channel
from ..common.requests import LaunchRequest, NotResumed, Resumed
from ..common.text import count, duration, redact
from ..doctor.subprocesses import probe
from ..health.judge import status_of
from ..launch.start import exclusive
from ..launch.unattended import notify_unstarted, require_private
from ..logs.failures import finding
from ..store import unfinished
from ..store.context import Context
from ..store.runs import Run, live_runs
from ..store.workspace import Workspace
from ..system.nvidia import read_gpus
from ..system.systemd import shutting_down, this_boot
from ..system.tmux import Tmux
from .boot_unit import Unit, UnitState
from .lost import Lost, find_lost
from .requeue import line_of, request_again, requeue

_DRIVER_TIMEOUT = 10 * 60.0
_PROBE_TIMEOUT = 60.0
# A boot loop is this many resumes in a row whose run was soon lost again, or came no further.
_MAX_BOOTS, _MAX_BOOTS_WITH_PROGRESS = 3, 10
_SOON = 30 * 60.0
# Beyond `stop_timeout`, a supervisor needs time for SIGKILL to work and for `notify`.
_SUPERVISOR_GRACE = 100.0


def main(archive: Path, verb: str) -> None:
    workspace = Workspace.of_agent(archive)
    if verb == "start":
        _resume(workspace)
    elif shutting_down():  # and not `systemctl stop`, which leaves the runs alone
        _let_jobs_save(workspace)


def _let_jobs_save(workspace: Workspace) -> None:
    """Hold up the shutdown until each supervisor has stopped its job, as `stop` would."""
    supervisors = list(filter(None, map(Run.supervisor, live_runs(workspace))))
    timeouts = [ticket["request"]["stop_timeout"] for ticket in unfinished.tickets(workspace)]
    deadline = time.monotonic() + max(timeouts, default=0) + _SUPERVISOR_GRACE
    for supervisor in supervisors:
        supervisor.signal(signal.SIGTERM)
    while time.monotonic() < deadline and any(one.alive() for one in supervisors):
        time.sleep(0.1)


def _resume(workspace: Workspace) -> None:
    unit = Unit(workspace)
    state = unit.state()
    if state["done_in"] == this_boot():
        return
    with suppress(OSError):
        unit.save_state(state)
    chosen = _chosen(workspace, state)
    if not (newest := next((lost.ticket for lost in reversed(chosen) if lost.ticket), None)):
        return
    os.environ.clear()
    os.environ.update(newest["environment"])
    context = Context(Channel(bytes, len), newest["place"], ExitStack())
    missing_gpus = _wait_for_gpus(chosen, state, context.place)

    def request_of(lost: Lost) -> LaunchRequest:
        request = request_again(lost, None, context.place)
        request["on_reboot"] = "resume"
        if looping:
            raise CheckFailed(
                f"the host keeps going down after it resumes {looping.launch.tag}, "
                "so it resumes nothing more"
            )
        if lost.launch.id in missing_gpus:
            raise HostError(f"after {duration(_DRIVER_TIMEOUT)}, {missing_gpus[lost.launch.id]}")
        require_private(context, request)
        request["resumed"] = _counted(lost)[0] if request["resumed"] else None
        return request

    try:
        tmux = Tmux(context.place, [])
        with exclusive(context, tmux):
            chosen = _chosen(workspace, state)  # someone may have launched or stopped meanwhile
            looping = next(filter(_is_in_a_boot_loop, chosen), None)
            queued, refused = requeue(context, tmux, chosen, request_of)
    except (DflashctlError, OSError) as raised:
        queued, reason = [], explained(raised, context.place["workspace"]).message
        refused = [NotResumed(run=x.launch.id, tag="", reason=reason, hint="") for x in chosen]
    print(f"resumed {count(len(queued), 'launch')}, and could not resume {len(refused)}")
    _report(context, chosen, refused)


def _chosen(workspace: Workspace, state: UnitState) -> list[Lost]:
    """Include a launch with no ticket, which cannot start, so that its queue stays behind it."""

    def is_covered(lost: Lost) -> bool:
        asked = lost.ticket and lost.ticket["request"]["on_reboot"] == "resume"
        return asked or lost.launch.number <= state["installed_after"]

    return [lost for lost in find_lost(workspace, []) if lost.recent and is_covered(lost)]


def _wait_for_gpus(chosen: list[Lost], state: UnitState, place: Place) -> dict[str, str]:
    """Wait for the GPUs that the launches had. Return what each one still lacks, by its id."""
    deadline = time.monotonic() + _DRIVER_TIMEOUT
    had = {
        one: ticket["gpus"] if ticket["request"]["on_reboot"] == "resume" else state["gpus"]
        for one, ticket, _ in chosen
        if ticket
    }
    while any(had.values()):
        working, problem = _working_gpus(place)
        lacking = {
            one.id: problem or f"only {len(working)} of the host's {number} GPUs work"
            for one, number in had.items()
            if number and not working.issuperset(one.spec["gpus"] or range(number))
        }
        if not lacking or time.monotonic() > deadline:
            return lacking
        time.sleep(2)
    return {}


def _working_gpus(place: Place) -> tuple[set[int], str | None]:
    try:
        working = {gpu["index"] for gpu in read_gpus(place) if not gpu["fault"]}
        # nvidia-smi answers even while /dev/nvidia-uvm is missing. CUDA does not.
        cuda = probe(Path(sys.executable), dict(os.environ), _PROBE_TIMEOUT, "cuda")
    except ProbeFailed as error:
        return set(), f"CUDA does not start: {error.message}"
    except HostError as error:
        return set(), error.message
    return (set(), f"CUDA does not start: {cuda['name']}") if cuda["code"] else (working, None)


def _counted(lost: Lost) -> tuple[Resumed, bool]:
    """Count one more boot against a launch, and return whether it has come further."""
    one = lost.launch
    earlier = lost.ticket and lost.ticket["request"]["resumed"]
    counted = earlier.copy() if earlier else Resumed(run=one.id, step=None, boots=0)
    if not isinstance(one, Run):  # it has only waited
        return counted, False
    counted["boots"] += 1
    step, best = status_of(one)["progress"]["step"], counted["step"]
    further = step is not None and (best is None or step > best)
    counted["run"], counted["step"] = one.id, step if further else best
    with suppress(OSError):
        last_sign = max(path.stat().st_mtime for path in (one.log(), *one.folder.iterdir()))
        if last_sign - one.record["started"] > _SOON and (further or step is None):
            counted["boots"] = 1
    return counted, further


def _is_in_a_boot_loop(lost: Lost) -> bool:
    counted, further = _counted(lost)
    return counted["boots"] > (_MAX_BOOTS_WITH_PROGRESS if further else _MAX_BOOTS)


def _report(context: Context, chosen: list[Lost], refused: list[NotResumed]) -> None:
    """Record why each launch was not resumed, and notify of the first in each line."""
    reasons, lines = {one["run"]: one["reason"] for one in refused}, set()
    for one, ticket, _ in chosen:
        if not ticket or one.id not in reasons:
            continue
        context.mask_replies(
            {"secrets": [], "env_file": ticket["request"]["env_file"], "verbatim": False}
        )
        reason = redact(reasons[one.id])
        print(f"{one.tag}: {reason}")
        with suppress(OSError):
            unfinished.save(context.workspace, {**ticket, "claimed": False, "refusal": reason})
        if line_of(one) not in lines:
            lines.add(line_of(one))
            status = status_of(one)  # on a full disk, it lacks the reason
            others = [found for found in status["findings"] if found["id"] != "not-resumed"]
            status["findings"] = [*others, finding("not-resumed", reason)]
            notify_unstarted(context, ticket["request"], status)
