"""The options that several commands take, and their completion in a shell."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dflashctl.agent.common.errors import DflashctlError, UsageError


def complete_host(context: typer.Context, incomplete: str) -> list[str]:
    from dflashctl.config.load import Inventory

    try:
        return [name for name in Inventory(_config(context)).names if name.startswith(incomplete)]
    except DflashctlError:
        return []


def complete_tag(context: typer.Context, incomplete: str) -> list[str]:
    """Complete the tags that earlier commands on this machine saw, without asking a host."""
    from dflashctl.config.load import Inventory
    from dflashctl.project.cache import known_tags

    try:
        root = Inventory(_config(context)).root
    except DflashctlError:
        return []
    return [tag for tag in known_tags(root) if tag.startswith(incomplete)]


def _config(context: typer.Context) -> Path | None:
    named = context.params.get("config")
    return Path(named) if named else None


def flag(name: str, help: str, *aliases: str) -> Any:
    """Declare an option that takes no value."""
    return typer.Option(name, *aliases, help=help)


def option(metavar: str, help: str, *names: str) -> Any:
    """Declare an option that takes a value. Without `names`, it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=help)


def tag_option(help: str) -> Any:
    return typer.Option("--tag", "-t", metavar="TAG", help=help, autocompletion=complete_tag)


def job_arguments(args: list[str] | None) -> list[str]:
    """Return what follows `--`. `launch exp2` must not relaunch with the argument `exp2`."""
    if args and sys.argv[-len(args) - 1 :] != ["--", *args]:
        hint = "a tag follows --tag, and the job's arguments follow --"
        raise UsageError(f"unexpected argument {args[0]!r}", hint)
    return args or []


def tags_argument(help: str) -> Any:
    return typer.Argument(metavar="[TAG or GLOB]...", help=help, autocompletion=complete_tag)


def host_option(help: str) -> Any:
    return typer.Option("--host", "-H", metavar="NAME", help=help, autocompletion=complete_host)


def release_argument(metavar: str, default: str) -> Any:
    help = f"A release id, the start of one, or a tag that ran it. Default: {default}."
    return typer.Argument(metavar=metavar, help=help, autocompletion=complete_tag)


_HOST = "The host or group. Default: DFLASHCTL_HOST, then `default` in hosts.yaml."
_CONFIG = "The settings file. Default: DFLASHCTL_CONFIG, then the nearest hosts.yaml."
HostOption = Annotated[str | None, host_option(_HOST)]
ConfigOption = Annotated[Path | None, option("FILE", _CONFIG)]
JsonOption = Annotated[bool, flag("--json", "Print the result as JSON.")]
VerboseOption = Annotated[bool, flag("--verbose", "Show each remote command on stderr.", "-v")]
TagOption = Annotated[str | None, tag_option("The run's tag. Default: the latest run's.")]
RunOption = Annotated[str | None, option("N", "The run's number or id, as `runs` shows it.")]
JobOption = Annotated[str | None, option("NAME", "Run this one of `jobs` in place of `command`.")]
EnvOption = Annotated[
    list[str] | None,
    option("K=V", "A variable for the job. A bare K is a secret from your shell. Repeatable."),
]
NowOption = Annotated[bool, flag("--now", "Kill the running job without waiting for it to save.")]
DryRunOption = Annotated[bool, flag("--dry-run", "List what would change, and change nothing.")]
StrictOption = Annotated[bool, flag("--strict", "Treat the checks' warnings as errors.")]
LimitOption = Annotated[
    int, typer.Option("--limit", "-n", metavar="N", min=1, max=100_000, help="Show the newest N.")
]
NeedGpusOption = Annotated[
    int | None, option("N", "Queue for any N free GPUs, and run in a session of its own.")
]
NoSmokeOption = Annotated[bool, flag("--no-smoke", "Skip the `smoke` command of hosts.yaml.")]
