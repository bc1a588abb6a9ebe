"""`dflashctl check`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import StrictOption


def check(
    cli: Invocation,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Check only these files.")
    ] = None,
    strict: StrictOption = False,
) -> None:
    """Check the project for broken files, as deploy does, without connecting to a host."""
    from dflashctl.views.deploy import checked, show_faults

    result = cli.client.check(files or (), strict=strict)
    show_faults(result["warnings"], every=True)
    cli.show(result, checked)
