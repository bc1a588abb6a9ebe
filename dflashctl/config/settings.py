"""The keys of hosts.yaml and the values that each takes."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from dflashctl.agent.common.manifest import parents
from dflashctl.config import values
from dflashctl.config.variables import check_references


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it contains a NUL character")
    return text


def _destination(text: str) -> str:
    values.Destination.parse(text)
    return text


def _address(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}", text):
        raise ValueError(f"{text!r} is not a host's name or IPv4 address: leave out any port")
    return text


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} cannot name a variable: use letters, digits and _")
    return name


def _password(text: str) -> str:
    if not re.fullmatch(r"\$\{[A-Za-z_][A-Za-z0-9_]*(:-)?\}", text):
        raise ValueError("keep it out of this file: write ${NAME}, and export NAME")
    return text


def _link_name(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or ".." in path.parts:
        raise ValueError(f"{name!r} is not a name inside the tag's folder")
    return str(path)


def _unnested(links: dict[str, str]) -> dict[str, str]:
    for name in links:
        if outer := links.keys() & parents(name):
            raise ValueError(f"{name} is inside the link {min(outer)}: give it another name")
    return links


def _literal_folders(folders: list[str]) -> list[str]:
    if wrong := [folder for folder in folders if re.search(r"[$*?]", folder)]:
        raise ValueError(f"{wrong[0]!r}: it takes no variables or globs; write ~ for the home")
    return folders


_Text = Annotated[str, Field(min_length=1), AfterValidator(_text)]
_Texts = Annotated[list[_Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
_LinkName = Annotated[_Text, AfterValidator(_link_name)]
_Duration = Annotated[float, BeforeValidator(values.parse_duration)]
_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_EnvValue = Annotated[
    str,
    BeforeValidator(lambda value: "" if value is None else value),
    AfterValidator(_text),
    AfterValidator(check_references),
]


class Settings(BaseModel):
    """The keys that may stand at the top of the file or under a host.

    Each docstring is the only description of its key. The schema, the table in docs/hosts.md and
    the comments that `init` writes are made from it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    ssh: Annotated[str, AfterValidator(_destination)] | None = None
    """The machine to connect to, as `[user@]host[:port]` or an alias from your ssh config.
    Default: this machine."""
    container: Annotated[int, Field(ge=100, le=999_999_999)] | None = None
    """The id of the Proxmox container that runs the job. Default: no container."""
    ssh_config: _Text | None = None
    """The ssh config file, as for `ssh -F`. Default: `~/.ssh/config`."""
    transport: Annotated[Literal["auto", "openssh", "fabric"], _AnyCase] = "auto"
    """The [ssh implementation](#ssh): `openssh` or `fabric`. Default: `auto`."""
    password: Annotated[str, AfterValidator(_password)] | None = None
    """The ssh password, written as `${NAME}`. Default: ask on the terminal if needed."""
    sudo: bool = False
    """Run `pct` through `sudo -n`. Default: false."""
    connect_timeout: Annotated[_Duration, Field(gt=0)] = 10
    """How long ssh may take to connect. Default: 10 seconds."""
    workspace: _Text | None = None
    """The host's folder for releases, tag folders, logs and records. Default: by kind of host."""
    python: _Text | None = None
    """The job's interpreter. Its folder comes first on the job's PATH, and it runs the agent if
    `python3` is missing or too old. Default: `python3`, or locally the one that runs dflashctl."""
    project: _Text | None = None
    """The project's name. A workspace refuses other projects. Default: the root folder's name."""
    files: _Texts | None = None
    """The [files, folders and globs](#what-a-release-holds) to deploy.
    Default: all that git does not ignore."""
    exclude: _Texts = []
    """Files to leave out of a release, as `.gitignore` patterns. Default: none."""
    links: Annotated[dict[_LinkName, _Text], AfterValidator(_unnested)] = {}
    """Symlinks from each tag's folder to existing host paths, as in `data: /data`.
    Default: none."""
    transfer: Annotated[Literal["push", "stream"], _AnyCase] = "push"
    """How a deploy reaches a container: `push` uses scp and `pct push`, and `stream` uses
    `pct exec` and stores nothing on the Proxmox host. Other hosts always stream.
    Default: `push`."""
    copy_to: _Text | None = None
    """A folder that also gets the release, for start scripts with fixed paths. Default: none."""
    command: _Text | None = None
    """The job's bash command line. It runs in the tag's folder with `pipefail`. Default: none."""
    jobs: dict[_Text, _Text] = {}
    """More command lines by name, for `launch --job`, as in `eval: python eval.py`.
    Default: none."""
    smoke: _Text | None = None
    """A short bash command line that a new release must pass before the old run is stopped.
    Default: none."""
    smoke_timeout: Annotated[_Duration, Field(gt=0)] = 300
    """How long `smoke` may take. Default: 5 minutes."""
    env: dict[Annotated[str, AfterValidator(_variable_name)], _EnvValue] = {}
    """The job's [variables](#variables). `${NAME}` is read from your shell at launch, and is
    kept secret. Default: none."""
    env_file: _Text | None = None
    """A [file of secret variables](reboots.md#env_file) on the host, read at each start.
    Default: none."""
    session: Annotated[str, AfterValidator(values.parse_session)] = "train"
    """The tmux session's name, in letters, digits, `_` and `-`. Default: `train`."""
    clear: Annotated[_Texts, AfterValidator(_literal_folders)] | None = None
    """Folders that `launch` [clears](commands.md#launch), with no variables or globs.
    Default: only the files that Inductor and Triton wrote in the job's compile cache."""
    stop_timeout: _Duration = 60
    """How long a job has to save between SIGTERM and SIGKILL. Default: 60 seconds."""
    stall_after: Annotated[_Duration, Field(gt=0)] | None = None
    """How long without progress is a [stall](verdicts.md#stalls). Default: learned from the run."""
    progress_pattern: Annotated[_Text, AfterValidator(values.parse_progress_pattern)] | None = None
    """A regular expression for [progress lines](progress.md). Default: common formats."""
    restarts: Annotated[int, Field(ge=0, le=10_000)] = 0
    """How many [automatic restarts](restarts.md#restarts) a run may have. Default: 0."""
    on_unhealthy: Annotated[Literal["keep", "stop", "restart"], _AnyCase] | None = None
    """Whether to [`keep`, `stop` or `restart`](restarts.md#on_unhealthy) a degraded or stalled
    run. Default: `restart` if `restarts` is set, otherwise `keep`."""
    on_reboot: Annotated[Literal["lost", "resume"], _AnyCase] = "lost"
    """With `resume`, the host [starts its lost runs again](reboots.md#on_reboot) when it boots.
    Default: `lost`."""
    notify: _Text | None = None
    """A bash command line that [gets each verdict](restarts.md#notify) as JSON. Default: none."""
    protect_runs: bool = False
    """Ask before `launch`, `stop` or `rm` touches another person's run or tag. Default: false."""
    python_hook: bool = True
    """Load [the hook](verdicts.md#the-hook) that reports steps and dead threads. Default: true."""
    unchecked: _Texts = []
    """Files that [the checks](checks.md) skip, as `.gitignore` patterns. Default: none."""
    keep_releases: Annotated[int, Field(ge=1)] = 20
    """How many releases [to keep](history.md#pruning) besides those that runs use. Default: 20."""
    keep_runs: Annotated[int, Field(ge=1)] | None = None
    """How many runs stay on record. Default: all."""
    address: Annotated[str, AfterValidator(_address)] | None = None
    """Where a [group](groups.md#launch) reaches its first member, as a name or an IPv4 address.
    Default: discovered."""
