"""Curves in a terminal, drawn in braille dots."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise

from plotille import Canvas
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from dflashctl.agent.common.messages import Point
from dflashctl.views.console import plain

LABELS = {"loss": "loss", "tokens_per_s": "tok/s"}

_COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "red")
_MARKS = "*o+x#@%&=~"
_BLANK = 0x2800
_MAX_WIDTH = 160


class Chart:
    """A chart of `height` lines, including its title and axis, at the available width."""

    def __init__(
        self,
        series: Mapping[str, Sequence[Point]],
        title: str,
        height: int,
        log_y: bool = False,
        legend: bool = False,
    ) -> None:
        self._series, self._title, self._rows = series, title, height - 2
        self._log_y, self._legend = log_y, legend

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        points = [point for one in self._series.values() for point in one]
        first, last = min(p[0] for p in points), max(p[0] for p in points)
        lowest, highest = min(p[1] for p in points), max(p[1] for p in points)
        low, high = map(self._scaled, (lowest, highest))
        labels = self._labels(low, high)
        margin = max(map(len, labels))
        columns = max(4, min(options.max_width, _MAX_WIDTH) - margin - 1)
        # Without colours, several curves need different marks.
        marked = options.ascii_only or (len(self._series) > 1 and not console.color_system)
        grid = [[(" ", "")] * columns for _ in range(self._rows)]
        title = plain(self._title, "bold")
        for (name, one), colour, mark in zip(self._series.items(), cycle(_COLOURS), cycle(_MARKS)):
            placed = [(_share(x, first, last), _share(self._scaled(y), low, high)) for x, y in one]
            for row, dots in zip(grid, _draw(placed, columns, self._rows), strict=True):
                for column, dot in enumerate(dots):
                    if ord(dot) > _BLANK:
                        row[column] = (mark if marked else dot, colour)
            if self._legend:
                key = f"   {mark if marked else '──'} {name} ({figure(one[-1][1])})"
                title += plain(key, f"not bold {colour}")
        tick, bar = "+|" if options.ascii_only else "┤│"
        title.no_wrap, title.overflow = not self._legend, "ellipsis"
        yield title
        for label, row in zip(labels, grid, strict=True):
            yield Text.assemble((f"{label:>{margin}}{tick if label else bar}", "dim"), *row)
        left = f"step {first:,}"
        axis = f"{'':{margin + 1}}{left}{f'{last:,}':>{max(0, columns - len(left))}}"
        yield Text(axis, "dim", no_wrap=True)

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._log_y else value

    def _labels(self, low: float, high: float) -> list[str]:
        rows = self._rows
        named = {0, rows - 1, *range(0, rows - 2, 4)} if high > low else {(rows - 1) // 2}
        shares = [row / max(1, rows - 1) for row in range(rows)]
        values = [high * (1 - share) + low * share for share in shares]
        return [
            figure(10 ** min(value, 308) if self._log_y else value) if row in named else ""
            for row, value in enumerate(values)
        ]


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def _share(value: float, low: float, high: float) -> float:
    # Halve first, since the difference of two finite losses may overflow.
    return (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5


def _draw(points: list[tuple[float, float]], columns: int, rows: int) -> list[str]:
    """Draw points from the unit square. Those that share a column of dots are averaged."""
    across, up = 2 * columns, 4 * rows
    by_column: dict[int, list[float]] = {}
    for x, y in points:
        by_column.setdefault(round(x * (across - 1)), []).append(y * (up - 1))
    dots = [(x, sum(ys) / len(ys)) for x, ys in sorted(by_column.items())]
    canvas = Canvas(columns, rows, xmax=across, ymax=up)
    canvas.point(*dots[0])
    for start, end in pairwise(dots):
        canvas.line(*start, *end)
    return str(canvas.plot(linesep="\n")).split("\n")
