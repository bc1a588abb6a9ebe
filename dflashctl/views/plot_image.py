"""Curves in a PNG or an SVG."""

import io
import warnings
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.files import replacing
from dflashctl.views.plot import Curves, Layout, Style

# A longer curve is drawn faint, under its moving average.
_SMOOTHED_FROM = 200
# Matplotlib's colours, with its grey last, since the unnamed curves are grey.
_COLOURS = [f"C{number}" for number in (0, 1, 2, 3, 4, 5, 6, 9, 8, 7)]
_GREY = "0.6"
_MARGIN = 0.04


def save_image(path: Path, curves: Curves, label: str, style: Style) -> None:
    layout = Layout(curves, label, style, len(_COLOURS))
    colours = dict(zip(layout.names, _COLOURS, strict=False))
    picture = Figure(figsize=(10, 5), dpi=150, layout="constrained")
    axes = picture.add_subplot(xlabel="step", yscale="log" if style.log_y else "linear")
    axes.set_ylabel(label, parse_math=False)
    # Values far above the axis are capped, since those near the largest float overflow.
    cap = 1e4 * max(abs(layout.top), abs(layout.bottom))
    lines = {}
    for tag in [*layout.grey, *reversed(colours)]:  # the first in the legend is drawn last
        steps, values = [p[0] for p in curves[tag]], [min(p[1], cap) for p in curves[tag]]
        colour, named = colours.get(tag, _GREY), tag in colours
        if len(values) >= _SMOOTHED_FROM:
            if not layout.grey:
                axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8, zorder=1)
            values = _averaged(values, len(values) // 100)
        marker = "o" if len(values) < (30 if named else 2) else ""
        [lines[tag]] = axes.plot(steps, values, color=colour, marker=marker, markersize=3)
        if not named:
            lines[tag].set(linewidth=0.7, alpha=0.6 if len(curves) < 100 else 0.3)
    for mark, tag, point in layout.marks(curves):
        axes.plot(*point, marker=mark, color=colours.get(tag, "0.2"), zorder=3)
    if layout.cut_off and (low := layout.bottom) < (high := layout.top):
        room = (high / low) ** _MARGIN if style.log_y else (high - low) * _MARGIN
        axes.set_ylim((low / room, high * room) if style.log_y else (low - room, high + room))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3, which="both")
    axes.spines[["top", "right"]].set_visible(False)
    notes = layout.notes()
    keys = [lines[tag] for tag in colours]
    keys += [Line2D([], [], marker=mark, color="0.2", linestyle="") for mark in notes]
    names = [*layout.names.values(), *notes.values()]
    picture.legend(keys, names, title=layout.heading, loc="outside right upper", frameon=False)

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
