"""`dflashctl du`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation

_LIMIT = "List the N largest tags. The JSON has all."


def du(
    cli: Invocation,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=0, help=_LIMIT)] = 10,
) -> None:
    """Show what takes the workspace's space, and how much of the disk is free."""
    from dflashctl.views.du import disk_usage

    cli.show_each(lambda host: host.du(), lambda usage: disk_usage(usage, limit))
