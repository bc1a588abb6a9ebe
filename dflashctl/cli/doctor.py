"""`doctor`."""

from typing import Annotated

import typer

from dflashctl.agent.common.errors import HostError
from dflashctl.cli.common import opened, report_each
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption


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
    with opened(host, config, as_json) as client:
        from dflashctl.views.console import show
        from dflashctl.views.doctor import check_lines, doctor_report, summary

        live = not as_json and not client.is_group
        reports = report_each(
            client,
            as_json,
            lambda one: one.doctor(
                patience=patience, on_check=lambda check: show(check_lines(check)) if live else None
            ),
            summary if live else doctor_report,
        )
    if not all(report["fit"] for report in reports):
        raise typer.Exit(HostError.exit_code)
