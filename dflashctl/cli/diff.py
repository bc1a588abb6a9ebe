"""`dflashctl diff`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag, release_argument


def diff(
    cli: Invocation,
    old: Annotated[str | None, release_argument("[OLD]", "the current release")] = None,
    new: Annotated[str | None, release_argument("[NEW]", "the working tree")] = None,
    names_only: Annotated[bool, flag("--name-only", "List only the files' names.")] = False,
    exit_code: Annotated[bool, flag("--exit-code", "Exit 1 if any file differs.")] = False,
) -> None:
    """Compare a release with the working tree or another release, or two runs' arguments too."""
    from dflashctl.views.releases import difference

    found = cli.show_each(lambda host: host.diff(old, new, names_only=names_only), difference)
    raise typer.Exit(int(exit_code and any(one["files"] for one in found)))
