"""The options that several commands take, and their completion in a shell."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.common.errors import DflashctlError


def complete_host(context: typer.Context, incomplete: str) -> list[str]:
    from dflashctl.config.load import Inventory

    try:
        return [name for name in Inventory(_config(context)).names if name.startswith(incomplete)]
    except DflashctlError:
        return []


def complete_tag(context: typer.Context, incomplete: str) -> list[str]:
    """Those that commands on this machine have seen. A Tab never waits for a host."""
    from dflashctl.config.load import Inventory
    from dflashctl.project.tags import known_tags

    try:
        root = Inventory(_config(context)).root
    except DflashctlError:
        return []
    return [tag for tag in known_tags(root) if tag.startswith(incomplete)]


def _config(context: typer.Context) -> Path | None:
    named = context.params.get("config")
    return Path(named) if named else None


def tag_option(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        "--tag", "-t", metavar="TAG", help=help, autocompletion=complete_tag
    )
    return option


HostOption = Annotated[
    str | None,
    typer.Option(
        "--host",
        "-H",
        metavar="NAME",
        help="A host or group. Else DFLASHCTL_HOST, else `default`.",
        autocompletion=complete_host,
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Else DFLASHCTL_CONFIG, else the nearest hosts.yaml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]
TagOption = Annotated[str | None, tag_option("Else that of the latest run.")]
NowOption = Annotated[bool, typer.Option("--now", help="Kill it, with no wait for a checkpoint.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only list what would change.")]
LimitOption = Annotated[
    int, typer.Option("--limit", "-n", metavar="N", min=1, max=100_000, help="The newest N.")
]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show each remote command, on stderr.")
]
