"""`dflashctl shell`."""

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import TagOption


def shell(cli: Invocation, tag: TagOption = None) -> None:
    """Open a shell in the tag's folder, with the job's environment."""
    from dflashctl.views.streams import OwnStreams, on_a_terminal

    raise typer.Exit(cli.first_member().interact("shell", OwnStreams(on_a_terminal()), tag=tag))
