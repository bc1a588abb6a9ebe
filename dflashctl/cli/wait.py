"""`dflashctl wait`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import option, tags_argument

_TIMED_OUT = 4
_TAGS = "Tags, globs in quotes, or a sweep's tag. Default: all that runs or is queued."


def wait(
    cli: Invocation,
    tags: Annotated[list[str] | None, tags_argument(_TAGS)] = None,
    timeout: Annotated[str | None, option("TIME", "Exit 4 after this long, such as 8h.")] = None,
) -> None:
    """Wait until runs have ended, and exit 0 only if each one succeeded."""
    from dflashctl.views.console import err, notice, out
    from dflashctl.views.wait import Results, tally

    cli.after_ctrl_c = "the runs go on"
    with Results(err if cli.as_json else out, cli.labels) as results:
        waited = cli.client.wait(tags or (), timeout=timeout, on_status=results.take)
    if cli.as_json or len(waited["runs"]) > 1 or waited["reason"] == "timeout":
        cli.show(waited, lambda _: tally(waited["runs"]))
    if waited["reason"] == "timeout":
        notice(f"--timeout {timeout} has passed, and the runs go on")
        raise typer.Exit(_TIMED_OUT)
    raise typer.Exit(int(not waited["succeeded"]))
