"""`top` and `plot`."""

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.agent.common.errors import CheckFailed, HostError, UsageError
from dflashctl.agent.common.text import some
from dflashctl.cli.common import opened, reporting
from dflashctl.cli.options import (
    ConfigOption,
    HostOption,
    JsonOption,
    complete_host,
    complete_tag,
    tag_option,
)

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import TagCurves
    from dflashctl.api import Client

_PICTURES = (".png", ".svg")
_MAX_TAGS = 10


class Metric(str, Enum):
    loss = "loss"
    tokens_per_s = "tokens_per_s"


def top(
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            "-H",
            metavar="NAME",
            help="Else every host. Repeatable.",
            autocompletion=complete_host,
        ),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Print one picture, and return.")] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """A live screen of every host: state, curves, GPUs, findings and the log's tail. q quits."""
    with reporting(as_json):
        from dflashctl.agent.common.messages import BAD_STATES
        from dflashctl.config.load import load_hosts
        from dflashctl.operations.top import blank_report, survey
        from dflashctl.views import console
        from dflashctl.views.top import host_picture
        from dflashctl.views.top_screen import run_screen

        configs = load_hosts(config, hosts or ())
        follow = not once and (as_json or console.out.is_terminal)
        reports = survey(configs, follow)
        while follow and as_json:
            console.show_json(reports.get())
        if follow:
            run_screen([blank_report(one) for one in configs], reports)
            return
        answers = {}
        for _ in configs:
            report = reports.get()
            answers[report["host"]] = report
            if not as_json:
                console.show(host_picture(report))
        if as_json:
            console.show_json({"hosts": [answers[one.name] for one in configs]})
    if any(report["error"] for report in answers.values()):
        raise typer.Exit(HostError.exit_code)
    states = {run["state"] for report in answers.values() for run in report["runs"]}
    raise typer.Exit(int(bool(states & BAD_STATES)))


def plot(
    named: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TAG]...", help="Else that of the latest run.", autocompletion=complete_tag
        ),
    ] = None,
    tags: Annotated[list[str] | None, tag_option("The same as a TAG. Repeatable.")] = None,
    metric: Annotated[
        Metric, typer.Option(case_sensitive=False, help="What to draw against the step.")
    ] = Metric.loss,
    log_y: Annotated[bool, typer.Option("--log-y", help="On a logarithmic scale.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a PNG or an SVG.")
    ] = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw the loss or throughput of one or several tags, in the terminal or into a file."""
    with opened(host, config, as_json) as client:
        from dflashctl.views import console
        from dflashctl.views.plot_terminal import LABELS, Chart

        wanted = [*(named or ()), *(tags or ())]
        if len(set(wanted)) > _MAX_TAGS:
            raise UsageError(f"a plot holds at most {_MAX_TAGS} tags", "name fewer")
        if output and output.suffix.lower() not in _PICTURES:
            raise UsageError(f"--output: {output} is neither .png nor .svg", "name it loss.png")
        curves = _curves(client, wanted)
        name, label = metric.value, LABELS[metric.value]
        series = {c["tag"]: c["loss" if metric is Metric.loss else "tokens_per_s"] for c in curves}
        if log_y:
            series = {tag: [p for p in points if p[1] > 0] for tag, points in series.items()}
        if empty := [tag for tag, points in series.items() if not points]:
            problem = f"the log of {some(empty)} shows no {label}{' above 0' * log_y}"
            if len(empty) == len(series):
                raise CheckFailed(
                    problem, "wait for a progress line, or set `progress_pattern` and launch again"
                )
            console.notice(problem)
        series = {tag: points for tag, points in series.items() if points}
        if output:
            from dflashctl.views.plot_image import save_picture

            save_picture(output, series, name, log_y)
            console.notice(f"wrote {output}")
        if as_json:
            file = output and str(output)
            console.show_json({"host": client.name, "curves": curves, "output": file})
        elif not output:
            height = max(8, min(24, console.out.height - 4))
            console.show(Chart(series, label, height, log_y, legend=True))


def _curves(client: "Client", tags: list[str]) -> list["TagCurves"]:
    """Ranks report the same loss, if any. So of a group, those of the member that shows most."""
    if not client.is_group:
        return client.curves(tags)
    from dflashctl.operations.group.members import results

    answers = client.each(lambda member: member.curves(tags))
    found = [one.result for one in answers if one.result] or results(answers)
    return max(found, key=lambda curves: sum(len(one["loss"]) for one in curves))
