"""`status`, `stop` and `runs`."""

from typing import Annotated

import typer

from dflashctl.cli.common import exit_by_verdict, opened, report, report_each
from dflashctl.cli.options import (
    ConfigOption,
    HostOption,
    JsonOption,
    LimitOption,
    NowOption,
    TagOption,
    tag_option,
)


def status(
    tag: TagOption = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's state, its progress, and what went wrong."""
    with opened(host, config, as_json) as client:
        from dflashctl.project.tags import remember_tags
        from dflashctl.views.status import details

        result = client.status(tag)
        report(client, as_json, result, details)
        remember_tags(client.config.root, [result["tag"]])
    exit_by_verdict(result)


def stop(
    tag: Annotated[str | None, tag_option("Its run and its queued launches.")] = None,
    session: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run in this tmux session, and its queue."),
    ] = None,
    queued: Annotated[bool, typer.Option("--queued", help="Only cancel queued launches.")] = False,
    now: NowOption = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a run and all of its processes, and no others."""
    with opened(host, config, as_json) as client:
        from dflashctl.views import console
        from dflashctl.views.status import verdict

        result = client.stop(tag, session=session, now=now, queued=queued)
        if not result["stopped"]:
            console.notice("nothing is queued" if queued else "no live run to stop")
        if as_json:
            keys = result["status"] or {"tag": None, "state": None}
            done = {"stopped": result["stopped"], "cancelled": result["cancelled"]}
            console.show_json({"host": client.name, **keys, **done})
        elif result["status"]:
            console.show(verdict(result["status"]))


def runs(
    tag: Annotated[str | None, tag_option("Else those of every tag.")] = None,
    limit: LimitOption = 20,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs and the queue, the newest first, with release, last loss and verdict."""
    with opened(host, config, as_json) as client:
        from dflashctl.project.tags import remember_tags
        from dflashctl.views.runs import run_table

        listed = report_each(
            client,
            as_json,
            lambda one: one.runs(tag, limit=limit),
            run_table,
            lambda found: {"runs": found},
        )
        remember_tags(client.config.root, (run["tag"] for found in listed for run in found))
