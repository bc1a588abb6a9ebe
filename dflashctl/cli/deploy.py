"""`deploy` and `check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.cli.common import opened, report
from dflashctl.cli.options import ConfigOption, DryRunOption, HostOption, JsonOption

if TYPE_CHECKING:
    from dflashctl.project.checks.faults import Fault

_StrictOption = Annotated[bool, typer.Option("--strict", help="Let a warning refuse it too.")]


def deploy(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Lay just these over the current release."),
    ] = None,
    dry_run: DryRunOption = False,
    no_check: Annotated[bool, typer.Option("--no-check", help="Skip the checks.")] = False,
    strict: _StrictOption = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the project, send what changed, verify it, and make it the current release."""
    with opened(host, config, as_json) as client:
        from dflashctl.views.deploy import deployed

        result = client.deploy(files or (), dry_run=dry_run, check=not no_check, strict=strict)
        show_warnings(result["warnings"])
        report(client, as_json, result, deployed)


def check(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Check just these.")
    ] = None,
    strict: _StrictOption = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the checks of deploy, with no connection."""
    with opened(host, config, as_json) as client:
        from dflashctl.views.deploy import checked

        result = client.check(files or (), strict=strict)
        show_warnings(result["warnings"], every=True)
        report(client, as_json, result, checked)


def show_warnings(found: list["Fault"], every: bool = False) -> None:
    from dflashctl.views import console
    from dflashctl.views.deploy import warnings

    for row in warnings(found, every):
        console.show(row, console.err)
