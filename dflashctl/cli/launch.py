"""`launch`."""

import sys
from typing import Annotated

import typer

from dflashctl.agent.errors import UsageError
from dflashctl.cli.common import (
    ConfigOption,
    HostOption,
    JsonOption,
    NowOption,
    TagOption,
    opened,
    parsed,
)
from dflashctl.config.values import parse_gpus, parse_session, parse_tag

_AFTER_CTRL_C = "a launch that has begun to stop the old run goes on: see `dflashctl status`"


def launch(
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="Added to the command.")
    ] = None,
    tag: TagOption = None,
    deploy: Annotated[bool, typer.Option("--deploy", help="Deploy first.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return at the first progress line, or the run's end.")
    ] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Move the tag's outputs aside.")] = False,
    now: NowOption = False,
    keep_cache: Annotated[bool, typer.Option("--keep-cache", help="Clear nothing.")] = False,
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="The GPUs that the job sees, such as 2,3.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Another tmux session, for a second job.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace what holds the session, without asking.")
    ] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop the old run, clear the cache, start the job in tmux, and confirm that it started."""
    with opened(host, config, as_json, _AFTER_CTRL_C) as connection:
        from dflashctl.operations import launch as operation
        from dflashctl.views import console
        from dflashctl.views.deploy import deployed
        from dflashctl.views.follow import StatusLine
        from dflashctl.views.status import details

        # `launch exp2` must not pass for a relaunch of the live tag with an argument.
        if args and sys.argv[-len(args) - 1 :] != ["--", *args]:
            raise UsageError(
                f"unexpected argument {args[0]!r}",
                "a tag follows --tag, and the job's arguments follow --",
            )
        options = operation.LaunchOptions(
            tag=parsed("--tag", parse_tag, tag),
            args=args or (),
            session=parsed("--session", parse_session, session),
            gpus=parsed("--gpus", parse_gpus, gpus),
            deploy=deploy,
            wait=wait,
            fresh=fresh,
            now=now,
            keep_cache=keep_cache,
            force=force,
        )
        with StatusLine() as status_line:
            result = operation.launch(
                connection,
                options,
                confirm=console.confirm,
                on_deploy=lambda done: console.show(deployed(done), console.err),
                on_status=status_line.update,
            )
        if result["tail"]:
            console.notice("the log ends with:")
            console.show(
                console.plain("\n".join(f"  {line}" for line in result["tail"])), console.err
            )
        if as_json:
            report = {"host": connection.config.name, **result["status"], "tail": result["tail"]}
            console.show_json(report)
        else:
            console.show(details(result["status"]))
    raise typer.Exit(int(result["failed"]))
