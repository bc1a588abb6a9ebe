"""`dflashctl diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.common.errors import UsageError
from dflashctl.cli.invocation import Invocation, exit_by_verdict
from dflashctl.cli.options import RunOption, TagOption

_FILE = "A log on this machine, or - for stdin. Default: the run's log on the host."


def diagnose(
    cli: Invocation,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", readable=False, help=_FILE)
    ] = None,
    tag: TagOption = None,
    run: RunOption = None,
) -> None:
    """Explain what went wrong in a run or a log file, root cause first, and what to do next."""
    from dflashctl.agent.logs.failures import errors_in
    from dflashctl.views.status import diagnosis, file_verdict

    if not file:
        status = cli.client.diagnose(tag, run=run)
        cli.show(status, diagnosis)
        exit_by_verdict(status, bool(errors_in(status["findings"])))
    if tag or run:
        flag = "--tag" if tag else "--run"
        raise UsageError(f"FILE and {flag} exclude each other", "drop one of them")
    from dflashctl.config.load import load_host_if_any
    from dflashctl.operations.diagnose import diagnose_file

    result = diagnose_file(file, load_host_if_any(cli.config, cli.host))
    cli.show_local(result, file_verdict)
    raise typer.Exit(int(bool(errors_in(result["findings"]))))
