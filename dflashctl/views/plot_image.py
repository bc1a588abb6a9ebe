"""Curves in a PNG or an SVG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.files import replacing
from dflashctl.agent.common.messages import Point
from dflashctl.views.plot_terminal import figure

# A longer curve is drawn faint, under its moving average.
_SMOOTHED_FROM = 200


def save_image(path: Path, series: Mapping[str, Sequence[Point]], label: str, log_y: bool) -> None:
    picture = Figure(figsize=(9, 5), dpi=150, layout="constrained")
    axes = picture.add_subplot(xlabel="step")
    axes.set_ylabel(label, parse_math=False)
    lines = []
    for number, points in enumerate(series.values()):
        steps, values = [p[0] for p in points], [p[1] for p in points]
        if len(points) >= _SMOOTHED_FROM:
            axes.plot(steps, values, color=f"C{number}", alpha=0.25, linewidth=0.8)
            values = _averaged(values, len(points) // 100)
        marker = "o" if len(points) < 30 else ""
        lines += axes.plot(steps, values, color=f"C{number}", marker=marker, markersize=3)
    axes.set_yscale("log" if log_y else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3, which="both")
    axes.spines[["top", "right"]].set_visible(False)
    names = [f"{tag} ({figure(points[-1][1])})" for tag, points in series.items()]
    axes.legend(lines, names, frameon=False)

    data = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture.savefig(data, format=path.suffix[1:].lower())
    try:
        with replacing(path, 0o666) as file:
            file.write(data.getvalue())
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}", "name a file in a folder that you can write"
        ) from None


def _averaged(values: list[float], reach: int) -> list[float]:
    windows = (values[max(0, i - reach) : i + reach + 1] for i in range(len(values)))
    return [sum(window) / len(window) for window in windows]
