"""`dflashctl exec`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import TagOption, flag


def exec(
    cli: Invocation,
    argv: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND...", help="A program and its arguments, with no shell."),
    ] = None,
    tag: TagOption = None,
    no_tty: Annotated[bool, flag("--no-tty", "Use pipes, even on a terminal.", "-T")] = False,
) -> None:
    """Run a command in the tag's folder with the job's environment, and exit with its code."""
    from dflashctl.views.console import show_error
    from dflashctl.views.streams import Labelled, OwnStreams, on_a_terminal

    client, labels = cli.client, cli.labels
    if not client.is_group:
        streams = OwnStreams(on_a_terminal() and not no_tty)
        raise typer.Exit(client.interact("exec", streams, argv or (), tag=tag))
    answers = client.each(
        lambda host: host.interact("exec", Labelled(labels[host.name]), argv or (), tag=tag)
    )
    for one in answers:
        if one.error:
            show_error(one.error, one.host)
    codes = (one.error.exit_code if one.error else one.result for one in answers)
    raise typer.Exit(next(filter(None, codes), 0))
