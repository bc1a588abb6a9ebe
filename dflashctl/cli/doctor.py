"""`doctor`."""

from typing import Annotated

import typer

from dflashctl.agent.errors import HostError
from dflashctl.cli.common import ConfigOption, HostOption, JsonOption, opened, parsed


def doctor(
    patience: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="How long one probe, such as `import torch`, may take. Else 2m.",
        ),
    ] = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check each link from ssh to torch, and give each failure its fix.

    It changes nothing, and exits 3 if the host is not fit. A warning alone does not fail it.
    """
    with opened(host, config, as_json) as connection:
        from dflashctl.config.values import parse_duration
        from dflashctl.operations import doctor as operation
        from dflashctl.views import console
        from dflashctl.views.doctor import check_lines, summary

        seconds = parsed("--patience", parse_duration, patience) or operation.PATIENCE
        on_check = None if as_json else lambda check: console.show(check_lines(check))
        report = operation.doctor(connection, on_check, seconds)
        if as_json:
            console.show_json({"host": connection.config.name, **report})
        else:
            console.show(summary(report))
    if not report["fit"]:
        raise typer.Exit(HostError.exit_code)
