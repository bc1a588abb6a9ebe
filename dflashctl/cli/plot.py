"""`dflashctl plot`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.text import some
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import complete_tag, flag, option, tag_option

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import Point, TagCurves

_IMAGE_SUFFIXES = (".png", ".svg")
_MAX_TAGS = 10
_TAGS = "The tags to draw. Default: the latest run's."
_METRIC = "What to draw against the step: loss, tokens_per_s, or any metric that `status` lists."


def plot(
    cli: Invocation,
    named: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TAG]...", help=_TAGS, autocompletion=complete_tag),
    ] = None,
    tags: Annotated[list[str] | None, tag_option("Another way to name a TAG. Repeatable.")] = None,
    metric: Annotated[str, option("METRIC", _METRIC)] = "loss",
    log_y: Annotated[bool, flag("--log-y", "Use a logarithmic y axis.")] = False,
    output: Annotated[
        Path | None, option("FILE", "Write a PNG or an SVG.", "--output", "-o")
    ] = None,
) -> None:
    """Draw the loss or another metric of one or several tags, in the terminal or into a file."""
    from dflashctl.views import console
    from dflashctl.views.plot_terminal import LABELS, Chart

    wanted = [*(named or ()), *(tags or ())]
    if len(set(wanted)) > _MAX_TAGS:
        raise UsageError(f"a plot holds at most {_MAX_TAGS} tags", "name fewer")
    if output and output.suffix.lower() not in _IMAGE_SUFFIXES:
        raise UsageError(f"--output: {output} is neither .png nor .svg", "name it loss.png")
    curves = cli.client.curves(wanted)
    series = _series(curves, metric)
    label = LABELS.get(metric.lower(), metric)
    if log_y:
        series = {tag: [p for p in points if p[1] > 0] for tag, points in series.items()}
    if empty := [tag for tag, points in series.items() if not points]:
        problem = f"the log of {some(empty)} shows no {label}{' above 0' if log_y else ''}"
        if len(empty) == len(series):
            raise CheckFailed(
                problem, "wait for a progress line, or set `progress_pattern` and launch again"
            )
        console.notice(problem)
    series = {tag: points for tag, points in series.items() if points}
    if output:
        from dflashctl.views.plot_image import save_image

        save_image(output, series, label, log_y)
        console.notice(f"wrote {output}")
    if cli.as_json:
        file = output and str(output)
        console.show_json({"host": cli.client.name, "curves": curves, "output": file})
    elif not output:
        height = max(8, min(24, console.out.height - 4))
        console.show(Chart(series, label, height, log_y, legend=True))


def _series(curves: "list[TagCurves]", metric: str) -> "dict[str, list[Point]]":
    """Return each tag's points of a metric, whose name may be in any letter case."""
    if metric.lower() in ("loss", "tokens_per_s"):
        return {c["tag"]: c["loss" if metric.lower() == "loss" else "tokens_per_s"] for c in curves}
    names = sorted({name for c in curves for name in c["metrics"]})
    matches = [metric] if metric in names else [n for n in names if n.lower() == metric.lower()]
    if not matches:
        known = some(sorted({"loss", "tokens_per_s", *names}), 30)
        raise UsageError(f"--metric: no run reports {metric!r}", f"pick one of these: {known}")
    return {c["tag"]: c["metrics"].get(matches[0], []) for c in curves}
