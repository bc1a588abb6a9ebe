"""What the CLI and the agent say to each other.

Both ends always come from one installation, so none of this is versioned. `RunStatus`, `Progress`,
`Finding`, `GpuReport`, `ProcessStacks`, `Curves` and `Overview` are also the JSON that commands
print: keys may be added, never changed.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from .manifest import Manifest

State = Literal[
    "queued", "running", "degraded", "stalled", "succeeded", "failed", "stopped", "lost"
]
BAD_STATES = frozenset({"degraded", "stalled", "failed", "lost"})
ENDED_STATES = frozenset({"succeeded", "failed", "stopped", "lost"})

# A card holds memory from here on: more than the CUDA context of a process that only looked at it.
HELD_MIB = 1024
NEARLY_FULL = 0.95


class Place(TypedDict):
    """Where the agent works. It comes with every request."""

    workspace: str
    project: str
    in_container: bool
    project_root: str | None  # set when the project's own files are on this host


class Progress(TypedDict):
    step: int | None
    total_steps: int | None
    loss: float | None
    tokens_per_s: float | None
    steps_per_s: float | None
    eta_seconds: float | None


class Finding(TypedDict):
    id: str
    severity: Literal["error", "warning"]
    line: int | None
    thread: str | None
    message: str
    advice: str
    ranks: list[int]
    count: int


class Frame(TypedDict):
    function: str
    file: str
    line: int | None
    code: str


class ThreadStack(TypedDict):
    name: str
    state: str | None  # the kernel's: running, sleeping, waiting for a device, or stopped
    frames: list[Frame]  # the innermost first


class ProcessStacks(TypedDict):
    pid: int
    command: str
    source: Literal["hook", "py-spy", "faulthandler", "kernel"]
    threads: list[ThreadStack]


class RunStatus(TypedDict):
    """Keys that describe a run are null for a log that `watch --log` names alone."""

    run: str | None
    tag: str | None
    state: State | None
    exit_code: int | None
    release: str | None
    session: str | None
    log: str
    dir: str | None
    started: float | None
    seconds: float | None
    progress: Progress
    findings: list[Finding]
    restarts: int
    stacks: list[ProcessStacks]  # those of a stall


def verdict_of(status: RunStatus) -> object:
    """The part of a status whose change is news. Progress and time are not."""
    return status["run"], status["state"], status["findings"]


class RunQuery(TypedDict):
    tag: str | None


class RunsQuery(TypedDict):
    tag: str | None
    limit: int


class StacksQuery(TypedDict):
    tag: str | None
    saved: bool


class StacksReport(TypedDict):
    run: str
    tag: str
    taken: float
    saved: bool
    processes: list[ProcessStacks]


Point = tuple[int, float]  # a step and a value


class Curves(TypedDict):
    loss: list[Point]
    tokens_per_s: list[Point]


class CurvesQuery(TypedDict):
    tags: list[str]
    points: int


class TagCurves(Curves):
    tag: str


class DeployRequest(TypedDict):
    files: Manifest
    overlay: bool
    dry_run: bool


class DeployPlan(TypedDict):
    release: str
    previous: str | None
    files: int
    changed: list[str]
    removed: list[str]
    missing: list[str]  # one path for each content that the host lacks
    inbox: str | None  # where the bundle is to be put


class Bundle(TypedDict):
    paths: list[str]
    sha256: str
    size: int
    streamed: bool
    push_output: str


class CommitRequest(TypedDict):
    files: Manifest
    overlay: bool
    bundle: Bundle | None


class ReleaseQuery(TypedDict):
    known: str | None


class CurrentRelease(TypedDict):
    release: str
    age: float
    files: Manifest | None  # left out when the release is the `known` one


class Policy(TypedDict):
    """How the supervisor judges the run, and what it does about it."""

    host: str
    stall_after: float | None
    progress_pattern: str | None
    restarts: int
    on_unhealthy: Literal["keep", "stop", "restart"]
    notify: str | None
    python_hook: bool


class LaunchRequest(TypedDict):
    release: str
    tag: str
    session: str
    command: str
    args: list[str]
    python: str
    env: dict[str, str]
    secrets: list[str]
    gpus: list[int] | None
    links: dict[str, str]
    copy_to: str | None
    clear: list[str] | None
    stop_timeout: float
    policy: Policy
    now: bool
    keep_cache: bool
    fresh: bool
    force: bool
    confirmed: list[str]
    wait: bool


class LaunchResult(TypedDict):
    status: RunStatus
    failed: bool
    tail: list[str]  # the log's last lines, when the run went wrong


class LaunchDefaults(TypedDict):
    tag: str
    session: str
    gpus: list[int] | None


class StopRequest(TypedDict):
    tag: str | None
    session: str | None
    timeout: float


class StopResult(TypedDict):
    status: RunStatus | None
    stopped: bool


class Bookmark(TypedDict):
    offset: int
    mark: int | None
    unread: int  # the characters before `offset` that come after the match of `until`
    matched: str | None


class Cursor(TypedDict):
    """All that a `watch` on a new connection needs, to go on after the last line it printed."""

    run: str | None
    bookmark: Bookmark


class WatchRequest(TypedDict):
    tag: str | None
    log: str | None
    grep: list[str]
    lines: int
    until: str | None
    timeout: float | None
    once: bool
    forever: bool
    progress_pattern: str | None  # for `log`; a run has its own
    resume: Cursor | None


class WatchResult(TypedDict):
    status: RunStatus
    reason: Literal["once", "matched", "verdict", "timeout"]
    matched: str | None


class GpuProcess(TypedDict):
    pid: int  # as nvidia-smi has it: in a container, a pid of the Proxmox host
    name: str | None
    memory_used_mib: int | None


class Holder(TypedDict):
    """A process on this side of the container's wall that has a card open."""

    pid: int
    command: str
    tag: str | None


class Gpu(TypedDict):
    index: int
    uuid: str | None
    name: str | None
    driver_version: str | None
    memory_used_mib: int | None
    memory_total_mib: int | None
    utilization: int | None
    temperature_c: int | None
    power_w: float | None
    power_limit_w: float | None
    fault: str | None  # such as "GPU is lost"
    processes: list[GpuProcess]
    holders: list[Holder]


class GpuReport(TypedDict):
    gpus: list[Gpu]
    warnings: list[str]


class RunOverview(RunStatus):
    curves: Curves
    tail: list[str]


class Overview(GpuReport):
    """One host in `top`: its live runs, or else its latest."""

    runs: list[RunOverview]
