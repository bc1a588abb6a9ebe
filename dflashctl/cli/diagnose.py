"""`diagnose` and `stacks`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.agent.common.errors import UsageError
from dflashctl.cli.common import exit_by_verdict, opened, report, report_each, reporting
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption, TagOption

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import Finding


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
    if file:
        raise typer.Exit(int(_has_error(_of_file(file, host, config, as_json))))
    with opened(host, config, as_json) as client:
        from dflashctl.views.status import verdict

        status = client.diagnose(tag)
        calm = "" if status["findings"] else "\nnothing is wrong"
        report(client, as_json, status, lambda found: verdict(found) + calm)
    exit_by_verdict(status, _has_error(status["findings"]))


def _has_error(findings: list["Finding"]) -> bool:
    return any(found["severity"] == "error" for found in findings)


def _of_file(file: Path, host: str | None, config: Path | None, as_json: bool) -> list["Finding"]:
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
    with opened(host, config, as_json) as client:
        from dflashctl.views.stacks import full_stacks

        report_each(client, as_json, lambda one: one.stacks(tag, saved=saved), full_stacks)
