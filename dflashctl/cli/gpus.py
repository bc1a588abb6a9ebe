"""`gpus`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.cli.common import opened, report_each
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption

if TYPE_CHECKING:
    from rich.console import RenderableType

    from dflashctl.agent.common.messages import GpuReport
    from dflashctl.api import Client

_SECONDS_BETWEEN_READINGS = 1.0


def gpus(
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current, until Ctrl-C.")] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each GPU's memory, load, temperature, power and processes, and what looks wrong."""
    with opened(host, config, as_json) as client:
        from dflashctl.views import console
        from dflashctl.views.gpus import gpu_report

        if watch and console.out.is_terminal and not as_json:
            from rich.live import Live

            with Live(console=console.out, auto_refresh=False) as live:
                while True:
                    live.update(_screen(client), refresh=True)
                    time.sleep(_SECONDS_BETWEEN_READINGS)
        while True:
            report_each(client, as_json, lambda one: one.gpus(), gpu_report)
            if not watch:
                return
            time.sleep(_SECONDS_BETWEEN_READINGS)


def _screen(client: "Client") -> "RenderableType":
    from dflashctl.views.gpus import gpu_report, gpu_reports

    return gpu_reports(beside_a_verdict(client)) if client.is_group else gpu_report(client.gpus())


def beside_a_verdict(client: "Client") -> dict[str, "GpuReport"]:
    """Each member's cards. A broken driver is a warning, so that it hides nothing else."""
    reports: dict[str, GpuReport] = {}
    for one in client.each(lambda member: member.gpus()):
        warnings = [f"{one.error.message}; {one.error.hint}"] if one.error else []
        reports[one.host] = one.result or {"gpus": [], "warnings": warnings}
    return reports
