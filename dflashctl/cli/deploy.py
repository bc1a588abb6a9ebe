"""`deploy` and `check`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.cli.common import ConfigOption, HostOption, JsonOption, opened


def deploy(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Lay just these over the current release."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would change.")
    ] = False,
    no_check: Annotated[bool, typer.Option("--no-check", help="Skip the syntax check.")] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the project, send what changed, verify it, and make it the current release."""
    with opened(host, config, as_json) as connection:
        from dflashctl.operations import deploy as operation
        from dflashctl.views import console
        from dflashctl.views.deploy import deployed

        result = operation.deploy(connection, files or (), dry_run, syntax=not no_check)
        if as_json:
            console.show_json({"host": connection.config.name, **result})
        else:
            console.show(deployed(result))


def check(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Check just these.")
    ] = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the checks of deploy, with no connection."""
    with opened(host, config, as_json) as connection:
        from dflashctl.agent.text import count
        from dflashctl.operations import check as operation
        from dflashctl.views import console

        scan = operation.check(connection.config, files or (), console.notice)
        if as_json:
            counts = {"files": len(scan.files), "python_files": scan.python_files}
            console.show_json({"host": connection.config.name, **counts, "faults": scan.faults})
        else:
            text = f"no faults in {count(scan.python_files, 'Python file')}"
            console.show(console.plain(f"{text}, of {count(len(scan.files), 'file')}", "green"))
