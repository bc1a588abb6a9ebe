"""`dflashctl pull`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import TagOption, flag, option

_PATHS = "Files, folders or quoted globs in the tag's folder. Default: all that the job wrote."


def pull(
    cli: Invocation,
    paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help=_PATHS)] = None,
    tag: TagOption = None,
    to: Annotated[
        Path | None, option("DIR", "The local folder. Default: the project's outputs/<tag>/.")
    ] = None,
    log: Annotated[bool, flag("--log", "Download the tag's log.")] = False,
) -> None:
    """Download a tag's outputs. It verifies each file, resumes, and skips files you have."""
    from dflashctl.operations.pull import PullIncomplete
    from dflashctl.views.console import show_error
    from dflashctl.views.pull import bars, pulled

    cli.after_ctrl_c = "pull again to resume"
    try:
        with bars() as on_progress:
            result = cli.client.pull(paths or (), tag=tag, to=to, log=log, on_progress=on_progress)
    except PullIncomplete as error:
        keys = {**error.pulled, "error": error.message, "hint": error.hint}
        cli.show(error.pulled, pulled, lambda _: keys)
        show_error(error)
        raise typer.Exit(error.exit_code) from None
    cli.show(result, pulled)
