"""`exec`, `shell` and `attach`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.cli.common import opened
from dflashctl.cli.options import ConfigOption, HostOption, TagOption

if TYPE_CHECKING:
    from dflashctl.api import Client


def exec_(
    argv: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND...", help="A program and its arguments. No shell."),
    ] = None,
    tag: TagOption = None,
    no_tty: Annotated[
        bool, typer.Option("--no-tty", "-T", help="Use pipes, even on a terminal.")
    ] = False,
    host: HostOption = None,
    config: ConfigOption = None,
) -> None:
    """Run a command in the tag's folder, with the job's environment. It exits as that does."""
    with opened(host, config, False) as client:
        from dflashctl.views import console
        from dflashctl.views.streams import Labelled, OwnStreams, on_a_terminal

        if not client.is_group:
            streams = OwnStreams(on_a_terminal() and not no_tty)
            raise typer.Exit(client.interact("exec", streams, argv or (), tag=tag))
        labels = console.labels([one.name for one in client.members])
        answers = client.each(
            lambda one: one.interact("exec", Labelled(labels[one.name]), argv or (), tag=tag)
        )
        for one in answers:
            if one.error:
                console.show_error(one.error, one.host)
    codes = (one.error.exit_code if one.error else one.result for one in answers)
    raise typer.Exit(next(filter(None, codes), 0))


def shell(tag: TagOption = None, host: HostOption = None, config: ConfigOption = None) -> None:
    """Open a shell in the tag's folder, with the job's environment."""
    with opened(host, config, False) as client:
        from dflashctl.views.streams import OwnStreams, on_a_terminal

        raise typer.Exit(_first(client).interact("shell", OwnStreams(on_a_terminal()), tag=tag))


def attach(
    tag: TagOption = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", "-r", help="Let no key through but the detach.")
    ] = False,
    host: HostOption = None,
    config: ConfigOption = None,
) -> None:
    """Attach to the run's tmux session. Ctrl-b d detaches, and Ctrl-C there stops the run."""
    with opened(host, config, False) as client:
        from dflashctl.views.streams import OwnStreams, require_a_terminal

        require_a_terminal("attach")
        streams = OwnStreams(tty=True)
        raise typer.Exit(_first(client).interact("attach", streams, tag=tag, read_only=read_only))


def _first(client: "Client") -> "Client":
    from dflashctl.views.console import notice

    first = client.members[0]
    if client.is_group:
        notice(f"a terminal leads to one member: {first.name} (-H names another)")
    return first
