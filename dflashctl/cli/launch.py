"""`launch`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.agent.common.errors import UsageError
from dflashctl.cli.common import opened, report
from dflashctl.cli.deploy import show_warnings
from dflashctl.cli.options import (
    ConfigOption,
    HostOption,
    JsonOption,
    NowOption,
    TagOption,
    complete_tag,
)

if TYPE_CHECKING:
    from dflashctl.operations.deploy import Deployed

_AFTER_CTRL_C = "a launch that has begun to stop the old run goes on: see `dflashctl status`"


def launch(
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="Added to the command.")
    ] = None,
    tag: TagOption = None,
    deploy: Annotated[bool, typer.Option("--deploy", help="Deploy first.")] = False,
    from_run: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="RUN",
            help="Reuse the release, command and arguments of a run: its number, or a tag.",
            autocompletion=complete_tag,
        ),
    ] = None,
    after: Annotated[
        bool, typer.Option("--after", help="Queue it, to start when the session's run ends.")
    ] = False,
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
    with opened(host, config, as_json, _AFTER_CTRL_C) as client:
        from dflashctl.project.tags import remember_tags
        from dflashctl.views import console
        from dflashctl.views.status import details
        from dflashctl.views.watch import StatusLine

        # `launch exp2` must not pass for a relaunch of the live tag with an argument.
        if args and sys.argv[-len(args) - 1 :] != ["--", *args]:
            raise UsageError(
                f"unexpected argument {args[0]!r}",
                "a tag follows --tag, and the job's arguments follow --",
            )
        with StatusLine() as status_line:
            result = client.launch(
                tag,
                args or (),
                deploy=deploy,
                from_run=from_run,
                after=after,
                wait=wait,
                fresh=fresh,
                now=now,
                keep_cache=keep_cache,
                gpus=gpus,
                session=session,
                force=force,
                confirm=console.confirm,
                on_deploy=_show_deploy,
                on_status=status_line.update,
            )
        remember_tags(client.config.root, [result["status"]["tag"]])
        if result["tail"]:
            console.notice("the log ends with:")
            console.show(
                console.plain("\n".join(f"  {line}" for line in result["tail"])), console.err
            )
        report(client, as_json, result["status"], details, lambda s: {**s, "tail": result["tail"]})
    raise typer.Exit(int(result["failed"]))


def _show_deploy(result: "Deployed") -> None:
    from dflashctl.views import console
    from dflashctl.views.deploy import deployed

    show_warnings(result["warnings"])
    console.show(deployed(result), console.err)
