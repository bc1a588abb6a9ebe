"""`dflashctl attach`."""

from typing import Annotated

import typer

from dflashctl.agent.common.errors import UsageError
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import TagOption, flag


def attach(
    cli: Invocation,
    tag: TagOption = None,
    read_only: Annotated[bool, flag("--read-only", "Ignore all keys except detach.", "-r")] = False,
) -> None:
    """Attach to the run's tmux session. Ctrl-b d detaches, and Ctrl-C there stops the run."""
    from dflashctl.views.streams import OwnStreams, on_a_terminal

    if not on_a_terminal():
        hint = "in a script or on Windows, use: dflashctl exec -- COMMAND"
        raise UsageError("`attach` needs a Unix terminal", hint)
    host = cli.first_member()
    raise typer.Exit(host.interact("attach", OwnStreams(tty=True), tag=tag, read_only=read_only))
