"""`gpus`."""

import time
from typing import Annotated

import typer

from dflashctl.cli.common import ConfigOption, HostOption, JsonOption, opened

_SECONDS_BETWEEN_READINGS = 1.0


def gpus(
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current, until Ctrl-C.")] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each GPU's memory, load, temperature, power and processes, and what looks wrong."""
    with opened(host, config, as_json) as connection:
        from rich.live import Live

        from dflashctl.operations import gpus as operation
        from dflashctl.views import console
        from dflashctl.views.gpus import gpu_report

        if watch and console.out.is_terminal and not as_json:
            with Live(console=console.out, auto_refresh=False) as live:
                while True:
                    live.update(gpu_report(operation.gpus(connection)), refresh=True)
                    time.sleep(_SECONDS_BETWEEN_READINGS)
        while True:
            report = operation.gpus(connection)
            if as_json:
                console.show_json({"host": connection.config.name, **report})
            else:
                console.show(gpu_report(report))
            if not watch:
                return
            time.sleep(_SECONDS_BETWEEN_READINGS)
