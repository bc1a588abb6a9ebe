"""The types that many requests share. requests.py declares the requests themselves.

`RunStatus`, `GpuReport` and the other results here are also the JSON that commands print, so keys
may be added to them, but never changed or removed.
"""

from __future__ import annotations

from typing import Literal, Optional, TypedDict

State = Literal[
    "queued", "running", "degraded", "stalled", "succeeded", "failed", "stopped", "lost"
]
BAD_STATES = frozenset({"degraded", "stalled", "failed", "lost"})
ENDED_STATES = frozenset({"succeeded", "failed", "stopped", "lost"})

# A GPU counts as in use from this much memory. An idle CUDA context takes less.
HELD_MIB = 1024
NEARLY_FULL = 0.95
# The free space that a launch requires for a run's records and the start of its log.
SPARE_BYTES = 16_000_000


class _Asker(TypedDict, total=False):
    """Who sends a request. An older ticket's place lacks these keys."""

    owner: str
    protect_runs: bool


class Place(_Asker):
    """The workspace and the kind of host that the agent works in. Every request carries it."""

    workspace: str
    project: str
    in_container: bool
    project_root: str | None  # set when the project's own files are on this host
    group: str | None  # the group that the command named, which narrows "the latest run"


class Progress(TypedDict):
    step: int | None
    total_steps: int | None
    loss: float | None
    tokens_per_s: float | None
    steps_per_s: float | None
    eta_seconds: float | None
    source: Literal["hook", "pattern", "log"] | None  # where the step and the loss come from


# The last value of each named number. None stands for NaN or infinity, which JSON cannot hold.
Metrics = dict[str, Optional[float]]
MAX_METRICS = 200


class Finding(TypedDict):
    id: str
    severity: Literal["error", "warning"]
    line: int | None
    thread: str | None
    message: str
    advice: str
    ranks: list[int]
    count: int
    evidence: Literal["observed", "log"]  # "log" when only the log's text says so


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


class Member(TypedDict):
    """One host's part in the run of a group."""

    group: str
    launch: str  # the same on all members
    node_rank: int
    nodes: int
    address: str
    port: int
    interface: str | None  # the network interface that reaches the other members


class Startup(TypedDict):
    """The time before the first step of a run's latest attempt."""

    finished: bool
    activity: str | None  # what the job does now, such as "compiling", if the hook can tell
    seconds: dict[str, float]  # by activity, with "other" for the rest


class Program(TypedDict):
    """What a run ran, with `***` for each secret."""

    command: str | None
    args: list[str]
    job: str | None  # its name under `jobs`
    variables: dict[str, str]  # from --env


class RunStatus(Program):
    """A run's verdict. For a plain log (`watch --log`), the keys about a run are null."""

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
    metrics: Metrics
    startup: Startup | None
    seconds_since_step: float | None  # of a live run that has stepped
    findings: list[Finding]
    restarts: int
    stacks: list[ProcessStacks]  # the stacks saved when it stalled
    member: Member | None
    gpu_ids: list[int] | None  # null if it named no GPUs, or still waits for them
    owner: str | None  # who launched it, as user@laptop
    stopped_by: str | None
    removed: bool  # `rm` has deleted its folder and its log
    clock: float  # the host's time now, which lets a reader compare `failed_at` across hosts
    failed_at: float | None


class ListedRun(RunStatus):
    """A row of `runs`."""

    trial: Trial | None
    best: float | None  # the lowest or highest value ever of the metric that the runs are sorted by


def verdict_of(status: RunStatus) -> object:
    """Return the part of a status that is worth reporting when it changes."""
    return status["run"], status["state"], status["findings"]


class StacksReport(TypedDict):
    run: str
    tag: str
    taken: float
    saved: bool
    processes: list[ProcessStacks]


Point = tuple[int, float]  # a step and a value


class MainCurves(TypedDict):
    loss: list[Point]
    tokens_per_s: list[Point]


class Curves(MainCurves):
    metrics: dict[str, list[Point]]  # every metric, by the job's own name


class TagCurves(Curves):
    tag: str
    diverged: bool  # its loss became NaN or infinite, which no curve can hold


class GitState(TypedDict):
    commit: str
    branch: str | None
    dirty: bool


class ReleaseInfo(TypedDict):
    release: str
    current: bool
    created: float
    files: int
    bytes: int
    git: GitState | None
    tags: list[str]  # the tags that ran it, or are queued to


class ReleaseChange(TypedDict):
    """What a deploy or a rollback changes."""

    release: str
    previous: str | None
    changed: list[str]
    added: list[str]  # those of `changed` that are new
    removed: list[str]


class RolledBack(ReleaseChange):
    git: GitState | None


class Link(TypedDict):
    """How the supervisors of a group's run find and recognise each other."""

    port: int  # on the first member
    key: str


class _GroupPolicy(TypedDict, total=False):
    link: Link


class Policy(_GroupPolicy):
    """How the supervisor judges the run, and what it does about it."""

    host: str
    stall_after: float | None
    progress_pattern: str | None
    restarts: int
    on_unhealthy: Literal["keep", "stop", "restart"]
    notify: str | None
    python_hook: bool


class JobEnv(TypedDict):
    """The interpreter and the variables that a job gets, and which values are secret."""

    python: str
    env: dict[str, str]
    secrets: list[str]


class LaunchResult(TypedDict):
    status: RunStatus
    failed: bool
    tail: list[str]  # the log's last lines, when the run went wrong
    timed_out: bool  # `timeout` passed before the job's first step


class Trial(TypedDict):
    """A run's place in a sweep."""

    sweep: str  # the sweep's tag
    params: dict[str, str]


class _AddedKeys(TypedDict, total=False):
    """Keys that older records lack."""

    member: Member | None
    owner: str | None
    job: str | None  # its name under `jobs`
    variables: dict[str, str | None]  # from --env; None stands for a secret from the laptop
    need_gpus: int | None  # then `gpus` holds those that the queue gave it
    trial: Trial | None


class RunSpec(_AddedKeys):
    """What a launch asked for. The records of a run and of a queued launch both start with it."""

    id: str
    tag: str
    session: str
    release: str
    command: str  # this and `args` may hold placeholders: see placeholders.py
    args: list[str]
    gpus: list[int] | None


class StopResult(TypedDict):
    status: RunStatus | None
    stopped: bool
    cancelled: list[str]  # the tags of the queued launches
    runs: list[RunStatus]  # each run that was stopped


class TerminalSize(TypedDict):
    rows: int
    columns: int


class Terminal(TerminalSize):
    term: str
    utf8: bool


ExecuteKind = Literal["exec", "shell", "attach"]


class Bookmark(TypedDict):
    offset: int
    mark: int | None
    unread: int  # the characters before `offset` that come after the match of `until`
    matched: str | None


class WatchResult(TypedDict):
    status: RunStatus
    reason: Literal["once", "matched", "verdict", "timeout"]
    matched: str | None


class GpuProcess(TypedDict):
    pid: int  # as nvidia-smi has it: in a container, a pid of the Proxmox host
    name: str | None
    memory_used_mib: int | None


class Holder(TypedDict):
    """A process that has a GPU open, and is visible from inside the container."""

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


class OtherRun(TypedDict):
    """A live run of another workspace. Of another Unix user's, only `user` and the GPUs show."""

    tag: str | None
    owner: str | None
    workspace: str | None
    user: str | None  # such as "the user bob (pid 812)"
    state: State | None
    seconds: float | None
    progress: Progress | None
    gpu_ids: list[int] | None  # null if it named no GPUs


class _Others(TypedDict, total=False):
    others: list[OtherRun]


class GpuReport(_Others):
    gpus: list[Gpu]
    warnings: list[str]


class RunOverview(RunStatus):
    curves: MainCurves
    tail: list[str]


class Overview(GpuReport):
    """What `top` shows of one host: its live runs, or its latest run if none is live."""

    runs: list[RunOverview]
