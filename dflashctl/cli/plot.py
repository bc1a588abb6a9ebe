"""`dflashctl plot`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.metric_names import find_metric, unknown_metric
from dflashctl.agent.common.text import some
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag, option, tag_option, tags_argument

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import Point, TagCurves

_IMAGE_SUFFIXES = (".png", ".svg")
_TAGS = "Tags, globs in quotes, or a sweep's tag. Default: the latest run's."
_METRIC = "What to draw against the step: loss, tokens_per_s, or any metric that `status` lists."
_DESC = "Of many curves, name the highest and not the lowest."


def plot(
    cli: Invocation,
    named: Annotated[list[str] | None, tags_argument(_TAGS)] = None,
    tags: Annotated[list[str] | None, tag_option("Another way to name a TAG. Repeatable.")] = None,
    metric: Annotated[str, option("METRIC", _METRIC)] = "loss",
    desc: Annotated[bool, flag("--desc", _DESC)] = False,
    log_y: Annotated[bool, flag("--log-y", "Use a logarithmic y axis.")] = False,
    output: Annotated[
        Path | None, option("FILE", "Write a PNG or an SVG.", "--output", "-o")
    ] = None,
) -> None:
    """Draw the loss or another metric of any number of tags, in the terminal or into a file."""
    from dflashctl.views import console
    from dflashctl.views.plot import Style
    from dflashctl.views.plot_terminal import LABELS, Chart

    if output and output.suffix.lower() not in _IMAGE_SUFFIXES:
        raise UsageError(f"--output: {output} is neither .png nor .svg", "name it loss.png")
    wanted = [*(named or ()), *(tags or ())]
    curves = cli.client.curves(wanted, metric=None if cli.as_json else metric)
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
    style = Style(log_y, desc, {one["tag"] for one in curves if one["diverged"]})
    if output:
        from dflashctl.views.plot_image import save_image

        save_image(output, series, label, style)
        console.notice(f"wrote {output}")
    if cli.as_json:
        file = output and str(output)
        console.show_json({"host": cli.client.name, "curves": curves, "output": file})
    elif not output:
        console.show(Chart(series, label, max(8, min(24, console.out.height - 4)), style))


def _series(curves: "list[TagCurves]", metric: str) -> "dict[str, list[Point]]":
    if main := find_metric(metric, ("loss", "tokens_per_s")):
        return {c["tag"]: c["loss" if main == "loss" else "tokens_per_s"] for c in curves}
    names = {name for c in curves for name in c["metrics"]}
    if names and not find_metric(metric, names):
        raise unknown_metric("--metric", metric, {"loss", "tokens_per_s", *names})
    return {c["tag"]: c["metrics"].get(find_metric(metric, c["metrics"]) or "", []) for c in curves}
