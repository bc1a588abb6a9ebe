"""Every request that the CLI can make of the agent, with the types of its argument and result.

The CLI calls `host.request(STATUS, tag)`, and the agent answers in a function that is marked
`@handles(STATUS)`, so mypy checks both ends against the declaration here. Arguments and results
travel as JSON. Both ends come from one installation, so none of this is versioned.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Literal, TypedDict, TypeVar, Union

from . import host_facts as facts
from . import messages
from .manifest import Manifest
from .messages import JobEnv, RunStatus, TerminalSize

A = TypeVar("A")
R = TypeVar("R")

Listener = tuple[str, Callable[[Any], object]]


class Request(Generic[A, R]):
    """A request with an argument of type A and a result of type R.

    `module` is the file in handlers/ that answers it, if that differs from `name`. `verbatim` turns
    off the masking of secrets in its result and events. It is only for paths, releases, hashes and
    facts that the CLI acts on, and that a secret with the same letters must not corrupt.
    """

    def __init__(self, name: str, module: str = "", verbatim: bool = False) -> None:
        self.name, self.module, self.verbatim = name, module or name, verbatim


class Event(Generic[A]):
    """A message with data of type A, which the agent sends while it works on a request."""

    def __init__(self, name: str) -> None:
        self.name = name

    def to(self, callback: Callable[[A], object]) -> Listener:
        """Return a listener for `Host.request` that passes this event's data to `callback`."""
        return self.name, callback


# Any request may send these events. BYTES is a raw frame, and is never masked.
NOTICE: Event[str] = Event("notice")
PROGRAM_STARTED: Event[list[str]] = Event("program_started")
BYTES: Event[bytes] = Event("bytes")


class DeployRequest(TypedDict):
    files: Manifest
    overlay: bool
    dry_run: bool


class DeployPlan(TypedDict):
    change: messages.ReleaseChange
    files: int
    missing: list[str]  # one path for each content that the host lacks
    inbox: str | None  # where a pushed bundle is to be put


class Bundle(TypedDict):
    """How the contents that the plan found missing arrive."""

    pushed: int | None  # its size if `pct push` delivered it, or None if it is streamed
    push_output: str


class Retention(TypedDict):
    releases: int
    runs: int | None


class CommitRequest(TypedDict):
    """The second half of a deploy, which completes the plan that the same agent made."""

    bundle: Bundle | None
    activate: bool
    git: messages.GitState | None
    keep: Retention
    python: str | None  # the job's interpreter, which checks the syntax
    checked_by: list[int]  # the version of the laptop's Python, which has checked it
    unchecked: list[str]


PLAN_DEPLOY: Request[DeployRequest, DeployPlan] = Request("plan_deploy", "deploy", verbatim=True)
COMMIT_DEPLOY: Request[CommitRequest, DeployPlan] = Request(
    "commit_deploy", "deploy", verbatim=True
)


class CurrentRelease(TypedDict):
    release: str
    age: float
    files: Manifest | None  # None if the CLI already knows this release


class RollbackRequest(TypedDict):
    release: str | None
    dry_run: bool


class NamedManifest(TypedDict):
    release: str
    files: Manifest
    run: messages.RunSpec | None  # if the name was that of a tag or a run


# The argument is a release whose files the CLI already knows.
CURRENT_RELEASE: Request[str | None, CurrentRelease] = Request("current", "releases", verbatim=True)
RELEASES: Request[int, list[messages.ReleaseInfo]] = Request("releases", "releases", verbatim=True)
ROLLBACK: Request[RollbackRequest, messages.RolledBack] = Request(
    "rollback", "releases", verbatim=True
)
# The argument names a release, a tag or a run. None means the current release.
MANIFEST: Request[str | None, NamedManifest] = Request("manifest", "releases", verbatim=True)
# The agent answers each hash with one BYTES event.
CONTENTS: Request[list[str], None] = Request("contents", "releases")


class LaunchFlags(TypedDict):
    now: bool
    keep_cache: bool
    fresh: bool
    force: bool
    wait: bool
    after: bool


class Resumed(TypedDict):
    """The lost run that a launch continues, and the count that ends a boot loop."""

    run: str
    step: int | None  # the furthest that it, or a run that it continued, has come
    boots: int  # how many boots in a row have resumed it to no avail


class Smoke(TypedDict):
    command: str
    timeout: float


class LaunchRequest(JobEnv, LaunchFlags):
    """A ticket stores this, so a new key needs a default in store/unfinished.py."""

    release: str
    tag: str
    session: str
    command: str
    args: list[str]
    gpus: list[int] | None
    links: dict[str, str]
    copy_to: str | None
    clear: list[str] | None
    stop_timeout: float
    policy: messages.Policy
    confirmed: list[str]  # the `question` of each NeedsConfirmation that the user agreed to
    member: messages.Member | None
    env_file: str | None
    from_laptop: list[str]  # the variables of `env` that hold a secret
    on_reboot: Literal["lost", "resume"]
    resumed: Resumed | None
    owner: str | None
    job: str | None
    variables: dict[str, str | None]  # see `RunSpec`; `env` has their values
    need_gpus: int | None
    trial: messages.Trial | None
    smoke: Smoke | None
    timeout: float | None  # the limit on `wait`


class Earlier(TypedDict):
    """What a tag was launched with before."""

    run: messages.RunSpec | None  # the last to have started
    live: bool
    launches: list[messages.RunSpec]  # the last of each job, queued or not, the newest first


class LaunchStatus(TypedDict):
    status: RunStatus
    progressed: bool  # the job has made a step or logged a loss


CHECK_LAUNCH: Request[LaunchRequest, None] = Request("check_launch", "launch")
LAUNCH: Request[LaunchRequest, messages.LaunchResult] = Request("launch")
CHECK_SWEEP: Request[list[LaunchRequest], None] = Request("check_sweep", "sweep")
SWEEP: Request[list[LaunchRequest], list[str]] = Request("sweep", verbatim=True)  # the ids
SMOKE_IS_DUE: Request[LaunchRequest, bool] = Request("smoke_is_due", "smoke")
SMOKE: Request[LaunchRequest, None] = Request("smoke")
# The argument is a tag. None means the latest run's.
EARLIER: Request[str | None, Earlier] = Request("earlier", "status", verbatim=True)
PAST_RUN: Request[str, messages.RunSpec] = Request("past_run", "status", verbatim=True)
LAUNCH_STATUS: Request[str, LaunchStatus] = Request("launch_status", "status")
LOG_TAIL: Request[str, list[str]] = Request("log_tail", "launch")
STATUS_CHANGED: Event[RunStatus] = Event("status")  # during LAUNCH and WATCH


class ResumeRequest(TypedDict):
    patterns: list[str]  # tags or globs; with none, what the last shutdown lost
    settings: LaunchRequest  # has the fresh secrets, and the rest for a launch with no ticket
    variables: dict[str, str]  # the fresh values of the lost launches' `--env NAME`


class NotResumed(TypedDict):
    run: str
    tag: str
    reason: str
    hint: str


class ResumeResult(TypedDict):
    resumed: list[RunStatus]  # in the order in which they start
    not_resumed: list[NotResumed]
    older: list[str]  # the lost tags that are resumed only by name


class BootUnit(TypedDict):
    """The systemd unit of `on_reboot: resume`."""

    path: str
    installed: bool
    problem: str | None  # why it would not work at boot
    fix: str | None  # for a problem that `setup` does not solve


RESUME: Request[ResumeRequest, ResumeResult] = Request("resume")
LOST_LAUNCHES: Request[list[str], list[messages.RunSpec]] = Request("lost", "resume", verbatim=True)
BOOT_UNIT: Request[None, BootUnit] = Request("boot_unit", "resume")
SET_BOOT_UNIT: Request[bool, None] = Request("set_boot_unit", "resume")  # install, or remove


class Offer(TypedDict):
    """Where a group's first member listens while the others test that they can reach it."""

    addresses: list[str]  # the likeliest first
    port: int
    link_port: int  # another free port, for the members' supervisors
    token: str


class Route(TypedDict):
    """The result of one member's attempt to reach one address of the first member."""

    error: str | None
    interface: str | None


OFFER_RENDEZVOUS: Request[str | None, Offer] = Request("offer", "rendezvous", verbatim=True)
REACH_RENDEZVOUS: Request[Offer, dict[str, Route]] = Request("reach", "rendezvous", verbatim=True)
CLOSE_RENDEZVOUS: Request[None, None] = Request("close", "rendezvous")


class RunsQuery(TypedDict):
    patterns: list[str]
    limit: int
    metrics: list[str]  # names that some run must report
    sort: str | None
    desc: bool


class CurvesQuery(TypedDict):
    patterns: list[str]
    metric: str | None  # leave the other curves empty


class StacksQuery(TypedDict):
    tag: str | None
    saved: bool


class Consent(TypedDict):
    """What the user has agreed to, in a request that may touch another person's run or tag."""

    force: bool
    confirmed: list[str]  # the `question` of each NeedsConfirmation that the user agreed to


class StopRequest(TypedDict, total=False):
    tag: str | None  # or a glob, or a sweep's tag
    all: bool
    consent: Consent  # without it, nobody is asked: the command undoes its own launch
    session: str | None
    timeout: float  # the seconds between SIGTERM and SIGKILL
    queued: bool  # cancel queued launches, and stop no run
    launch: str  # stop only this host's part in this group launch
    check_only: bool


class ByNumber(TypedDict):
    run: str  # a run's number or id, or the id of a group's launch


class Log(TypedDict):
    run: str
    tag: str
    log: str


# A run: by its tag, by its number, or the latest.
Which = Union[str, ByNumber, None]
STATUS: Request[Which, RunStatus] = Request("status")
DIAGNOSE: Request[Which, RunStatus] = Request("diagnose")
LOGS: Request[Which, Log] = Request("logs", "status")  # the text comes in BYTES events, masked
RUNS: Request[RunsQuery, list[messages.ListedRun]] = Request("runs")
STACKS: Request[StacksQuery, messages.StacksReport] = Request("stacks")
STOP: Request[StopRequest, messages.StopResult] = Request("stop")
GPUS: Request[None, messages.GpuReport] = Request("gpus")
CURVES: Request[CurvesQuery, list[messages.TagCurves]] = Request("curves", "runs")
# With the argument True, the agent sends OVERVIEW_CHANGED every second and never returns.
OVERVIEW: Request[bool, messages.Overview] = Request("overview", "top")
OVERVIEW_CHANGED: Event[messages.Overview] = Event("overview")


class Cursor(TypedDict):
    """Where `watch` resumes on a new connection: just after the last line that it printed."""

    run: str | None
    bookmark: messages.Bookmark


class WatchRequest(TypedDict):
    tag: str | None
    log: str | None
    grep: list[str]
    lines: int
    until: str | None
    timeout: float | None
    once: bool
    forever: bool
    progress_pattern: str | None  # used with `log`, since a run records its own
    resume: Cursor | None


class LogLines(TypedDict):
    lines: list[str]
    cursor: Cursor


WATCH: Request[WatchRequest, messages.WatchResult] = Request("watch")
LOG_LINES: Event[LogLines] = Event("lines")


class WaitRequest(TypedDict):
    patterns: list[str]
    runs: list[str]  # after a reconnect, the keys that are not final yet, in place of `patterns`
    timeout: float | None


class WaitChange(TypedDict):
    key: str  # the id that was first waited for, which a resumed run does not keep
    status: RunStatus
    final: bool


WAIT: Request[WaitRequest, None] = Request("wait")
WAIT_CHANGED: Event[list[WaitChange]] = Event("changed")  # the first one lists all the launches


class OutputsQuery(TypedDict):
    tag: str | None
    paths: list[str]
    log: bool


class Output(TypedDict):
    path: str
    size: int
    modified: int  # in nanoseconds
    executable: bool


class Missed(TypedDict):
    """A file or folder that `pull` or `push` could not transfer."""

    path: str
    reason: str


class Outputs(TypedDict):
    tag: str
    generation: str | None  # see `Checkout`
    missed: list[Missed]
    files: list[Output]
    unmatched: list[str]


class Wanted(TypedDict):
    """A file that `pull` asks for, with hashes of the copies that the laptop already has."""

    path: str
    whole: str | None
    offset: int
    start: str | None  # the hash of the first `offset` bytes, from an interrupted pull


LIST_OUTPUTS: Request[OutputsQuery, Outputs] = Request("list_outputs", "pull", verbatim=True)
# Each file gets FILE_UNCHANGED, or FILE_GONE, or FILE_BEGINS with BYTES events and FILE_ENDS.
# FILE_UNREADABLE may take the place of any of these.
SEND_OUTPUTS: Request[list[Wanted], None] = Request("send_outputs", "pull", verbatim=True)
FILE_UNCHANGED: Event[Output] = Event("unchanged")
FILE_GONE: Event[str] = Event("gone")
FILE_UNREADABLE: Event[Missed] = Event("unreadable")
FILE_BEGINS: Event[tuple[Output, int]] = Event("begins")  # with the offset that it resumes at
FILE_ENDS: Event[str] = Event("ends")  # with its SHA-256


class PushPlace(TypedDict):
    """The folder that `push` writes into, and `links`. In a result, the paths are resolved."""

    to: str
    links: dict[str, str]


class PushSurvey(TypedDict):
    """What the destination has at some paths. A path that is free appears nowhere."""

    files: dict[str, tuple[int, int]]  # the size and the stamp
    partials: dict[str, int]  # the bytes that an interrupted push has left
    obstacles: dict[str, str]  # why nothing can be put there


class PushStart(TypedDict):
    folders: list[str]  # each after its parent
    files: int
    size: int
    force: bool


class Placed(TypedDict):
    stamps: dict[str, int]
    missed: list[Missed]


# This locks the destination until END_PUSH. The paths of the others start there.
BEGIN_PUSH: Request[PushPlace, PushPlace] = Request("begin_push", "push", verbatim=True)
# A folder's path ends in a slash.
SURVEY_PUSH: Request[list[str], PushSurvey] = Request("survey_push", "push", verbatim=True)
# Return the SHA-256 of each file or, where the flag is set, of its partial file.
HASH_PUSHED: Request[list[tuple[str, bool]], list[str]] = Request("hash", "push", verbatim=True)
# After READY_FOR_FILES, the CLI sends frames, and an empty one at the end. A frame is a line with a
# JSON list of pieces, and then their bytes. A piece is a path, an offset, a length, the file's mode
# and time, and the file's SHA-256 if this is its last piece.
RECEIVE_FILES: Request[PushStart, None] = Request("receive_files", "push", verbatim=True)
END_PUSH: Request[None, None] = Request("end_push", "push")
READY_FOR_FILES: Event[None] = Event("ready")
FILES_PLACED: Event[Placed] = Event("placed")


class ExecuteRequest(JobEnv):
    kind: messages.ExecuteKind
    tag: str | None
    argv: list[str]
    terminal: messages.Terminal | None
    read_only: bool
    env_file: str | None


EXEC: Request[ExecuteRequest, None] = Request("exec")
COMMAND_STARTED: Event[None] = Event("started")
INPUT_TAKEN: Event[None] = Event("taken")
COMMAND_EXITED: Event[int] = Event("exited")
# What the CLI sends during EXEC: bytes for stdin, a new terminal size, and at the end None.
ExecInput = Union[bytes, TerminalSize, None]


class ForwardRequest(TypedDict):
    network: str | None  # the laptop's `network_id`
    own_ports: list[int]  # the host's ports whose numbers the laptop listens on too


# Both ends send the frames of common/tunnel.py as BYTES, until the CLI sends None.
FORWARD: Request[ForwardRequest, None] = Request("forward")
FORWARDING: Event[list[int]] = Event("forwarding")  # with the ports that have a listener


class TagUsage(TypedDict):
    tag: str
    bytes: int  # of its folder
    log_bytes: int
    live: bool


class PathUsage(TypedDict):
    path: str
    bytes: int


class DiskSpace(PathUsage):
    free: int


class DiskUsage(TypedDict):
    workspace: str
    bytes: int
    parts: dict[str, int]  # tags, logs, saved, data, releases, records and other
    tags: list[TagUsage]  # the largest first
    other: list[PathUsage]
    skipped: list[Missed]
    disks: list[DiskSpace]


class RemovalQuery(TypedDict):
    tags: list[str]  # tags or globs, as in `keep`
    keep: list[str]
    keep_best: str | None  # a metric
    desc: bool
    missing_ok: bool  # another member of the group has a match for each of `tags` and `keep`


class Removal(TypedDict):
    tag: str
    run: str  # its newest launch; REMOVE refuses a tag that has had another since
    bytes: int
    owner: str | None


class RemovalPlan(TypedDict):
    tags: list[Removal]
    kept: list[str]


DISK_USAGE: Request[None, DiskUsage] = Request("du", verbatim=True)
PLAN_REMOVAL: Request[RemovalQuery, RemovalPlan] = Request("plan_removal", "rm", verbatim=True)
REMOVE: Request[list[Removal], None] = Request("remove", "rm")


def _fact(name: str) -> Request[facts.Probe, R]:
    """Declare a request of `doctor`, which judges the true facts and masks its own report."""
    return Request(name, "doctor", verbatim=True)


AGENT_PYTHON: Request[facts.Probe, str] = _fact("agent_python")
PROGRAM_VERSION: Request[facts.Probe, str | None] = _fact("program_version")
INTERPRETER: Request[facts.Probe, facts.Interpreter | None] = _fact("interpreter")
WORKSPACE: Request[facts.Probe, str] = _fact("workspace")
WORKSPACE_PRIVACY: Request[facts.Probe, None] = _fact("workspace_privacy")
COPY_TO: Request[facts.Probe, None] = _fact("copy_to")
LINK_TARGET: Request[facts.Probe, None] = _fact("link_target")
LINK_OWNER: Request[facts.Probe, None] = _fact("link_owner")
HOSTNAME: Request[facts.Probe, facts.Hostname] = _fact("hostname")
DISKS: Request[facts.Probe, list[facts.Disk]] = _fact("disks")
SHARED_MEMORY: Request[facts.Probe, facts.SharedMemory | None] = _fact("shared_memory")
MEMORY: Request[facts.Probe, facts.MemoryFacts] = _fact("memory")
DRIVER: Request[facts.Probe, facts.Driver] = _fact("driver")
DEVICES: Request[facts.Probe, dict[str, str | None]] = _fact("devices")
LIBRARY: Request[facts.Probe, facts.Library | None] = _fact("library")
NVIDIA_SMI: Request[facts.Probe, list[messages.Gpu] | None] = _fact("nvidia_smi")
CUDA: Request[facts.Probe, facts.Cuda] = _fact("cuda")
TORCH: Request[facts.Probe, facts.Torch] = _fact("torch")
EXTENSION_VERSION: Request[facts.Probe, str] = _fact("extension_version")
COMPILER: Request[facts.Probe, facts.Compiler] = _fact("compiler")

ENVIRONMENT: Request[facts.EnvironmentRequest, facts.EnvironmentState] = Request("env", "setup")
INSTALL: Request[facts.EnvironmentRequest, None] = Request("install", "setup")
INSTALL_OUTPUT: Event[str] = Event("output")
