"""`diagnose` and `stacks`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.errors import UsageError
from dflashctl.agent.messages import Finding
from dflashctl.cli.common import (
    ConfigOption,
    HostOption,
    JsonOption,
    TagOption,
    opened,
    parsed,
    reporting,
)
from dflashctl.config.values import parse_tag


def diagnose(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]", readable=False, help="A log on this machine, or - for stdin."
        ),
    ] = None,
    tag: TagOption = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name what went wrong in a run or a log file, the first cause first, with the next steps."""
    with reporting(as_json):
        if file and tag:
            raise UsageError("FILE and --tag exclude each other", "drop one of them")
    findings = (
        _of_file(file, host, config, as_json) if file else _of_run(tag, host, config, as_json)
    )
    raise typer.Exit(int(any(found["severity"] == "error" for found in findings)))


def _of_run(tag: str | None, host: str | None, config: Path | None, as_json: bool) -> list[Finding]:
    with opened(host, config, as_json) as connection:
        from dflashctl.operations.diagnose import of_run
        from dflashctl.views import console
        from dflashctl.views.status import verdict

        status = of_run(connection, parsed("--tag", parse_tag, tag))
        if as_json:
            console.show_json({"host": connection.config.name, **status})
        else:
            console.show(verdict(status) + ("" if status["findings"] else "\nnothing is wrong"))
    return status["findings"]


def _of_file(file: Path, host: str | None, config: Path | None, as_json: bool) -> list[Finding]:
    with reporting(as_json):
        from dflashctl.config.load import load_host_if_any
        from dflashctl.operations.diagnose import of_file
        from dflashctl.views import console
        from dflashctl.views.status import file_verdict

        result = of_file(file, load_host_if_any(config, host))
        if as_json:
            console.show_json(result)
        else:
            console.show(file_verdict(result))
    return result["findings"]


def stacks(
    tag: TagOption = None,
    saved: Annotated[
        bool, typer.Option("--saved", help="Those from when it stalled or a thread died.")
    ] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what each thread of the job is doing now. It never harms the job."""
    with opened(host, config, as_json) as connection:
        from dflashctl.operations import runs
        from dflashctl.views import console
        from dflashctl.views.stacks import full_stacks

        report = runs.stacks(connection, parsed("--tag", parse_tag, tag), saved)
        if as_json:
            console.show_json({"host": connection.config.name, **report})
        else:
            console.show(full_stacks(report))
