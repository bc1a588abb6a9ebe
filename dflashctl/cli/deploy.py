"""`dflashctl deploy`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import DryRunOption, StrictOption, flag


def deploy(
    cli: Invocation,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Send only these, on top of the current release."),
    ] = None,
    dry_run: DryRunOption = False,
    no_check: Annotated[bool, flag("--no-check", "Skip the checks for broken files.")] = False,
    strict: StrictOption = False,
) -> None:
    """Check the project, send the files that changed, and make them the current release."""
    from dflashctl.views.deploy import deployed, show_faults

    result = cli.client.deploy(files or (), dry_run=dry_run, check=not no_check, strict=strict)
    show_faults(result["warnings"])
    cli.show(result, deployed)
