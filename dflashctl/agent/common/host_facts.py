"""The facts that the agent reports to `doctor` and `setup`. The laptop judges them."""

from __future__ import annotations

from typing import Literal, TypedDict

from .messages import JobEnv

# Compiled extensions, as the module's name and the package that provides it.
EXTENSIONS = {
    "triton": "triton",
    "flash_attn": "flash-attn",
    "fla": "flash-linear-attention",
    "causal_conv1d": "causal-conv1d",
    "mamba_ssm": "mamba-ssm",
    "xformers": "xformers",
    "bitsandbytes": "bitsandbytes",
}


class Probe(TypedDict):
    """The argument of each of `doctor`'s requests."""

    job: JobEnv
    timeout: float
    target: str  # the program, module or include folder, for the requests that need one


class Interpreter(TypedDict):
    path: str
    version: str
    prefix: str
    isolated: bool  # a virtual or conda environment
    from_distribution: bool  # if so, its headers and its venv module are separate packages
    include: str
    has_headers: bool
    has_ensurepip: bool
    modules: list[str]  # which of pip, torch and the extensions are installed
    distributions: list[str]


class Hostname(TypedDict):
    name: str
    resolves: bool


class Disk(TypedDict):
    path: str
    free: int
    on_root: bool


class SharedMemory(TypedDict):
    total: int
    free: int | None


class MemoryFacts(TypedDict):
    total: int | None
    limit: int | None
    oom_kills: int


class Driver(TypedDict):
    version: str | None  # the kernel module's version
    gpus_on_bus: int
    has_devices: bool


class Library(TypedDict):
    path: str
    version: str | None


class Cuda(TypedDict):
    load_error: str | None
    code: int | None
    name: str | None
    devices: int
    version: int  # the newest CUDA that the driver runs: 12040 is 12.4


class Torch(TypedDict):
    version: str
    cuda: str | None
    available: bool
    warning: str
    architectures: list[str]
    capabilities: list[int]  # 90 is sm_90


class Compiler(TypedDict):
    name: str
    path: str | None
    failure: str | None  # why it could not compile the test file
    has_cxx: bool


class ToolInput(TypedDict):
    """The project's files for uv or conda to read on the host, in a temporary folder."""

    name: Literal["uv", "conda"]
    files: dict[str, str]  # the text at each relative path
    folder: str  # where among them the tool runs
    arguments: list[str]  # more for `uv sync`
    check: bool  # whether uv can compare the lock with pyproject.toml


class EnvironmentRequest(TypedDict):
    job: JobEnv
    tool: ToolInput | None
    program: str | None  # the path of that tool, if the host has it
    requirements: list[str]
    constraints: list[str]


class EnvironmentState(TypedDict):
    python: str
    exists: bool
    isolated: bool
    is_conda: bool
    foreign: bool  # it has packages, and `setup` has never installed into it
    installed: bool  # these requirements were installed, and no package has gone since
    packages: list[str]  # the system packages that this Python lacks
    live_tags: list[str]
