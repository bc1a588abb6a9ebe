"""`dflashctl top`."""

from typing import Annotated

import typer

from dflashctl.agent.common.errors import HostError
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag, host_option


def top(
    cli: Invocation,
    host: Annotated[list[str] | None, host_option("Show only this host. Repeatable.")] = None,
    once: Annotated[bool, flag("--once", "Print the screen once, and exit.")] = False,
) -> None:
    """Show a live screen of every host: runs, loss curves, GPUs, errors and logs. q quits."""
    from dflashctl.agent.common.messages import BAD_STATES
    from dflashctl.config.load import load_hosts
    from dflashctl.operations.background import next_item
    from dflashctl.operations.top import blank_report, survey
    from dflashctl.views import console
    from dflashctl.views.top import host_panel
    from dflashctl.views.top_screen import run_screen

    configs = load_hosts(cli.config, host or ())
    follow = not once and (cli.as_json or console.out.is_terminal)
    reports = survey(configs, follow)
    while follow and cli.as_json:
        console.show_json(next_item(reports))
    if follow:
        run_screen([blank_report(one) for one in configs], reports)
        return
    answers = {}
    for _ in configs:
        report = next_item(reports)
        answers[report["host"]] = report
        if not cli.as_json:
            console.show(host_panel(report))
    if cli.as_json:
        console.show_json({"hosts": [answers[one.name] for one in configs]})
    if any(report["error"] for report in answers.values()):
        raise typer.Exit(HostError.exit_code)
    states = {run["state"] for report in answers.values() for run in report["runs"]}
    raise typer.Exit(int(bool(states & BAD_STATES)))
