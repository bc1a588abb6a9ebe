"""`status`, `stop` and `runs`."""

from typing import Annotated

import typer

from dflashctl.cli.common import (
    ConfigOption,
    HostOption,
    JsonOption,
    NowOption,
    TagOption,
    exit_by_verdict,
    opened,
    parsed,
)
from dflashctl.config.values import parse_session, parse_tag


def status(
    tag: TagOption = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's state, its progress, and what went wrong."""
    with opened(host, config, as_json) as connection:
        from dflashctl.operations import runs as operation
        from dflashctl.views import console
        from dflashctl.views.status import details

        result = operation.status(connection, parsed("--tag", parse_tag, tag))
        if as_json:
            console.show_json({"host": connection.config.name, **result})
        else:
            console.show(details(result))
    exit_by_verdict(result)


def stop(
    tag: Annotated[
        str | None, typer.Option("--tag", "-t", metavar="TAG", help="Else the one live run.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="The run in this tmux session.")
    ] = None,
    now: NowOption = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a run and all of its processes, and no others."""
    with opened(host, config, as_json) as connection:
        from dflashctl.operations import runs as operation
        from dflashctl.views import console
        from dflashctl.views.status import verdict

        tag, session = parsed("--tag", parse_tag, tag), parsed("--session", parse_session, session)
        result = operation.stop(connection, tag, session, now)
        if not result["stopped"]:
            console.notice("no live run to stop")
        if as_json:
            report = result["status"] or {"tag": None, "state": None}
            console.show_json(
                {"host": connection.config.name, **report, "stopped": result["stopped"]}
            )
        elif result["status"]:
            console.show(verdict(result["status"]))


def runs(
    tag: Annotated[
        str | None, typer.Option("--tag", "-t", metavar="TAG", help="Else those of every tag.")
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=1, max=100_000, help="The newest N.")
    ] = 20,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs, the newest first, with release, duration, last loss and verdict."""
    with opened(host, config, as_json) as connection:
        from dflashctl.operations import runs as operation
        from dflashctl.views import console
        from dflashctl.views.runs import run_table

        listed = operation.history(connection, parsed("--tag", parse_tag, tag), limit)
        if as_json:
            console.show_json({"host": connection.config.name, "runs": listed})
        else:
            console.show(run_table(listed))
