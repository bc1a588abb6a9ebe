"""`dflashctl gpus`."""

import time
from typing import TYPE_CHECKING, Annotated

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag

if TYPE_CHECKING:
    from rich.console import RenderableType

    from dflashctl.agent.common.messages import GpuReport

_REFRESH_SECONDS = 1.0


def gpus(
    cli: Invocation,
    watch: Annotated[bool, flag("--watch", "Refresh every second, until Ctrl-C.")] = False,
) -> None:
    """Show each GPU's memory, load, temperature, power and processes, and what looks wrong."""
    from dflashctl.views.console import out
    from dflashctl.views.gpus import gpu_report

    if watch and out.is_terminal and not cli.as_json:
        from rich.live import Live

        client = cli.client
        with Live(console=out, auto_refresh=False) as live:
            while True:
                reports = all_gpus(cli) if client.is_group else {client.name: client.gpus()}
                live.update(gpu_tables(cli, reports), refresh=True)
                time.sleep(_REFRESH_SECONDS)
    while True:
        cli.show_each(lambda host: host.gpus(), gpu_report)
        if not watch:
            return
        time.sleep(_REFRESH_SECONDS)


def all_gpus(cli: Invocation) -> dict[str, "GpuReport"]:
    """Return each host's GPUs. A broken driver becomes a warning, so that it hides nothing else."""
    reports: dict[str, GpuReport] = {}
    for one in cli.client.each(lambda host: host.gpus()):
        warnings = [f"{one.error.message}; {one.error.hint}"] if one.error else []
        reports[one.host] = one.result or {"gpus": [], "warnings": warnings}
    return reports


def gpu_tables(cli: Invocation, reports: dict[str, "GpuReport"]) -> "RenderableType":
    from rich.console import Group

    from dflashctl.views.gpus import gpu_report

    return Group(*(Group(*cli.heading(host), gpu_report(one)) for host, one in reports.items()))
