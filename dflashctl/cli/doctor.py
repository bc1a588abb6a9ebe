"""`dflashctl doctor`."""

from typing import Annotated

import typer

from dflashctl.agent.common.errors import HostError
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import option

_PATIENCE_HELP = "The timeout of each probe, such as `import torch`. Default: 2m."


def doctor(
    cli: Invocation,
    patience: Annotated[str | None, option("DURATION", _PATIENCE_HELP)] = None,
) -> None:
    """Check everything a job needs, from ssh to CUDA, and print the fix for each failure.

    It changes nothing. It exits 3 if a check fails, and 0 if there are only warnings.
    """
    from dflashctl.views.console import show
    from dflashctl.views.doctor import check_lines, doctor_report, summary

    live = not cli.as_json and not cli.client.is_group
    reports = cli.show_each(
        lambda host: host.doctor(
            patience=patience, on_check=lambda check: show(check_lines(check)) if live else None
        ),
        summary if live else doctor_report,
    )
    raise typer.Exit(0 if all(report["fit"] for report in reports) else HostError.exit_code)
