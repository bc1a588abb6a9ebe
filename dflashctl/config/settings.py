"""The keys of hosts.yaml and the values that each takes."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from dflashctl.agent.common.manifest import parents
from dflashctl.config.values import (
    Destination,
    parse_duration,
    parse_progress_pattern,
    parse_session,
)
from dflashctl.config.variables import check_references


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return text


def _destination(text: str) -> str:
    Destination.parse(text)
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
            raise ValueError(f"{name} lies inside the link {min(outer)}: give it another name")
    return links


def _literal_folders(folders: list[str]) -> list[str]:
    if wrong := [folder for folder in folders if re.search(r"[$*?]", folder)]:
        raise ValueError(f"{wrong[0]!r}: it takes no variables or globs; write ~ for the home")
    return folders


_Text = Annotated[str, Field(min_length=1), AfterValidator(_text)]
_Texts = Annotated[list[_Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
_LinkName = Annotated[_Text, AfterValidator(_link_name)]
_Duration = Annotated[float, BeforeValidator(parse_duration)]
_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_EnvValue = Annotated[
    str,
    BeforeValidator(lambda value: "" if value is None else value),
    AfterValidator(_text),
    AfterValidator(check_references),
]


class Settings(BaseModel):
    """What may stand at the top of the file, or under one host. Editors show the docstrings."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    ssh: Annotated[str, AfterValidator(_destination)] | None = None
    """[user@]host[:port], or an alias from the ssh config."""
    container: Annotated[int, Field(ge=100, le=999_999_999)] | None = None
    """The Proxmox container's id."""
    ssh_config: _Text | None = None
    """Another ssh config file, as ssh -F takes."""
    transport: Annotated[Literal["auto", "openssh", "fabric"], _AnyCase] = "auto"
    """Your own OpenSSH, or fabric and paramiko."""
    password: Annotated[str, AfterValidator(_password)] | None = None
    """${NAME}: the ssh password, from the environment."""
    sudo: bool = False
    """Run pct through sudo -n."""
    connect_timeout: Annotated[_Duration, Field(gt=0)] = 10
    """Seconds, or 90s, 8m, 2h."""
    workspace: _Text | None = None
    """The host's folder for releases, tags and logs."""
    python: _Text | None = None
    """The job's interpreter."""
    project: _Text | None = None
    """The name that a workspace records."""
    files: _Texts | None = None
    """The files, folders and globs of a release."""
    exclude: _Texts = []
    """Patterns to leave out, as in a .gitignore."""
    links: Annotated[dict[_LinkName, _Text], AfterValidator(_unnested)] = {}
    """Names in each tag's folder, with paths on the host."""
    transfer: Annotated[Literal["push", "stream"], _AnyCase] = "push"
    """push: by scp and pct push. stream: through pct exec."""
    copy_to: _Text | None = None
    """A folder where launch also places the release."""
    command: _Text | None = None
    """A bash command line, run in the tag's folder."""
    env: dict[Annotated[str, AfterValidator(_variable_name)], _EnvValue] = {}
    """The job's variables. ${NAME} comes from the laptop."""
    session: Annotated[str, AfterValidator(parse_session)] = "train"
    """The tmux session."""
    clear: Annotated[_Texts, AfterValidator(_literal_folders)] | None = None
    """Folders that launch removes."""
    stop_timeout: _Duration = 60
    """The time between SIGTERM and SIGKILL."""
    stall_after: Annotated[_Duration, Field(gt=0)] | None = None
    """The time without progress that is a stall."""
    progress_pattern: Annotated[_Text, AfterValidator(parse_progress_pattern)] | None = None
    """A regular expression for progress lines."""
    restarts: Annotated[int, Field(ge=0, le=10_000)] = 0
    """How many automatic restarts a run may have."""
    on_unhealthy: Annotated[Literal["keep", "stop", "restart"], _AnyCase] | None = None
    """What happens to a degraded or stalled run."""
    notify: _Text | None = None
    """A command line that gets each verdict as JSON."""
    python_hook: bool = True
    """Load the hook for stacks and dead threads."""
    unchecked: _Texts = []
    """Patterns of files that no check reads."""
    keep_releases: Annotated[int, Field(ge=1)] = 20
    """How many releases to keep, beside those of runs."""
    keep_runs: Annotated[int, Field(ge=1)] | None = None
    """How many runs to keep the records of."""
    address: Annotated[str, AfterValidator(_address)] | None = None
    """Where the other members of a group reach this host."""
