"""`dflashctl push`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag, option

_PATHS = "Local files or folders. Each lands under its last name."
_TO = "The folder on the host. A relative path starts at the workspace."


def push(
    cli: Invocation,
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help=_PATHS)],
    to: Annotated[str, option("DIR", _TO)] = "data",
    force: Annotated[bool, flag("--force", "Replace the host's files where they differ.")] = False,
) -> None:
    """Upload data, once for all tags. It verifies each file, resumes, and skips what is there."""
    from dflashctl.operations.push import PushIncomplete
    from dflashctl.views.console import show_error
    from dflashctl.views.pull import bars
    from dflashctl.views.push import pushed

    cli.after_ctrl_c = "push again to resume"
    try:
        with bars() as on_progress:
            result = cli.client.push(paths, to=to, force=force, on_progress=on_progress)
    except PushIncomplete as error:
        keys = {**error.pushed, "error": error.message, "hint": error.hint}
        cli.show(error.pushed, pushed, lambda _: keys)
        show_error(error)
        raise typer.Exit(error.exit_code) from None
    cli.show(result, pushed)
