"""Curves in a terminal, drawn in braille dots."""

import math
from itertools import pairwise

from plotille import Canvas
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from dflashctl.views.console import plain
from dflashctl.views.plot import Curves, Layout, Style, figure

LABELS = {"loss": "loss", "tokens_per_s": "tok/s"}

_COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "red")
_GREY = "bright_black"
_MARKS = "*o+#@%"
_BLANK = 0x2800
_MAX_WIDTH = 160


class Chart:
    """A chart of `height` lines, including its title and axis. With a style, it has a legend."""

    def __init__(self, curves: Curves, title: str, height: int, style: Style | None = None) -> None:
        self._curves, self._title, self._rows = curves, title, height - 2
        self._log_y, self._legend = bool(style and style.log_y), bool(style)
        self._layout = Layout(curves, title if style else "", style or Style(), len(_COLOURS))
        steps = [step for points in curves.values() for step, _ in points]
        self._first, self._last = min(steps), max(steps)
        self._low, self._high = map(self._scaled, (self._layout.bottom, self._layout.top))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        layout, labels = self._layout, self._labels(self._low, self._high)
        margin, width = max(map(len, labels)), min(options.max_width, _MAX_WIDTH)
        columns = max(4, width - margin - 1)
        # Without colours, several curves need different marks.
        colourless = console.no_color or not console.color_system
        marked = options.ascii_only or (len(self._curves) > 1 and colourless)
        pens = dict(zip(layout.names, zip(_MARKS, _COLOURS, strict=True), strict=False))
        grid = [[(" ", "")] * columns for _ in range(self._rows)]
        # Later layers cover earlier ones, so the best curve is drawn last.
        named = [*pens][::-1] if layout.heading else [*pens]
        layers = [(layout.grey, (".", _GREY)), *(([tag], pens[tag]) for tag in named)]
        for tags, (mark, colour) in layers:
            placed = [[*map(self._placed, self._curves[tag])] for tag in tags]
            for row, dots in zip(grid, _draw(placed, columns, self._rows), strict=True):
                for column, dot in enumerate(dots):
                    if ord(dot) > _BLANK:
                        row[column] = (mark if marked else dot, colour)
        for mark, tag, point in layout.marks(self._curves):
            x, y = self._placed(point)
            row = grid[self._rows - 1 - round(y * (4 * self._rows - 1)) // 4]
            row[round(x * (2 * columns - 1)) // 2] = mark, pens[tag][1] if tag in pens else "bold"

        title = plain(", ".join(filter(None, [self._title, layout.heading])), "bold")
        keys = [
            plain(f"{mark if marked else '──'} {layout.names[tag]}", colour)
            for tag, (mark, colour) in pens.items()
        ]
        keys += [plain(f"{mark} {note}") for mark, note in layout.notes().items()]
        yield from _wrapped([title, *(keys if self._legend else ())], width)
        tick, bar = "+|" if options.ascii_only else "┤│"
        for label, row in zip(labels, grid, strict=True):
            yield Text.assemble((f"{label:>{margin}}{tick if label else bar}", "dim"), *row)
        left = f"step {self._first:,}"
        axis = f"{'':{margin + 1}}{left}{f'{self._last:,}':>{max(0, columns - len(left))}}"
        yield Text(axis, "dim", no_wrap=True)

    def _placed(self, point: tuple[float, float]) -> tuple[float, float]:
        """Return a point's place in the unit square, or above it."""
        x, y = point[0], self._scaled(point[1])
        return _share(x, self._first, self._last), _share(y, self._low, self._high)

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


def _wrapped(parts: list[Text], width: int) -> list[Text]:
    """Put the parts on as few lines as splits none of them."""
    lines: list[Text] = []
    for part in parts:
        if lines and lines[-1].cell_len + 3 + part.cell_len <= width:
            lines[-1].append("   ").append_text(part)
        else:
            lines.append(Text(no_wrap=True, overflow="ellipsis").append_text(part))
    return lines


def _share(value: float, low: float, high: float) -> float:
    # Halve first, since the difference of two finite losses may overflow.
    return (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5


def _draw(curves: list[list[tuple[float, float]]], columns: int, rows: int) -> list[str]:
    """Draw curves in the unit square. Points that share a column of dots are averaged."""
    across, top = 2 * columns, 4 * rows - 1
    canvas = Canvas(columns, rows, xmax=across, ymax=top + 1)
    for points in curves:
        by_column: dict[float, list[float]] = {}
        for x, y in points:
            by_column.setdefault(round(x * (across - 1)), []).append(y * top)
        dots = [(x, sum(ys) / len(ys)) for x, ys in sorted(by_column.items())]
        for (x0, y0), (x1, y1) in pairwise([dots[0], *dots]):
            if y0 > top + 0.5 and y1 > top + 0.5:
                continue
            # Of a line that crosses the top, draw the part below it.
            if y0 > top + 0.5:
                x0, y0 = x1 + (x0 - x1) * (top - y1) / (y0 - y1), top
            elif y1 > top + 0.5:
                x1, y1 = x0 + (x1 - x0) * (top - y0) / (y1 - y0), top
            canvas.line(x0, y0, x1, y1)
    return str(canvas.plot(linesep="\n")).split("\n")
