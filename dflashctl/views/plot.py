"""What a plot shows, in a terminal or a file: which curves it names, and where its axis ends."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dflashctl.agent.common.messages import Point
from dflashctl.agent.common.text import count, some

Curves = Mapping[str, Sequence[Point]]

# For these, a curve far above the others has blown up. For a reward, it would be the best one.
_BLOWS_UP = re.compile(r"loss|ppl|perplexity|norm|nll|xent|mse|bpb", re.IGNORECASE)
# A peak is off the axis from this multiple of the calmer runs' peaks, linear or logarithmic.
_FAR_ABOVE, _FAR_ABOVE_IN_LOG = 3, 100


@dataclass(frozen=True)
class Style:
    log_y: bool = False
    highest: bool = False  # the best curves are the highest
    diverged: Collection[str] = ()


class Layout:
    """Up to `colours` curves are all named. Of more, the best are, and the rest are grey."""

    def __init__(self, curves: Curves, label: str, style: Style, colours: int) -> None:
        values = {tag: [value for _, value in points] for tag, points in curves.items()}
        self.bottom = min(map(min, values.values()))
        self.top, self.heading = max(map(max, values.values())), ""
        if _BLOWS_UP.search(label) and not style.highest:
            self.top = min(self.top, _ceiling([*values.values()], self.bottom, style.log_y))
        self.cut_off = [tag for tag in curves if max(values[tag]) > self.top]
        self.diverged = [tag for tag in curves if tag in style.diverged]
        shown = {tag: math.nan if tag in style.diverged else its[-1] for tag, its in values.items()}
        if len(curves) > colours:
            best = {tag: (max if style.highest else min)(its) for tag, its in values.items()}
            order = sorted(best, key=best.__getitem__, reverse=style.highest)
            shown = {tag: best[tag] for tag in order[: min(colours - 1, 8)]}
            which = "highest" if style.highest else "lowest"
            self.heading = f"the {len(shown)} {which} of {len(curves):,}"
        self.names = {tag: f"{tag} ({figure(value)})" for tag, value in shown.items()}
        self.grey = [tag for tag in curves if tag not in shown]

    def notes(self) -> dict[str, str]:
        """Return what the marks `x` and `^` stand for, if the plot has them."""
        notes = {"x": ("diverged", self.diverged), "^": ("off the axis", self.cut_off)}
        return {
            mark: f"{what}: {some(tags) if len(tags) < 3 else count(len(tags), 'run')}"
            for mark, (what, tags) in notes.items()
            if tags
        }

    def marks(self, curves: Curves) -> list[tuple[str, str, tuple[float, float]]]:
        """Return each mark, its tag, and where that curve leaves the axis or turns to NaN."""
        leaving = [(tag, _crossing(curves[tag], self.top)) for tag in self.cut_off]
        ends = [(tag, *curves[tag][-1]) for tag in self.diverged]
        return [
            *(("^", tag, (x, self.top)) for tag, x in leaving),
            *(("x", tag, (x, min(y, self.top))) for tag, x, y in ends),
        ]


def _ceiling(curves: list[list[float]], bottom: float, log_y: bool) -> float:
    """Return the highest value to show, so that runs that blew up do not flatten the others."""
    peaks = sorted(map(max, curves))
    calm = peaks[(len(peaks) - 1) // 4]
    if not log_y and calm > _FAR_ABOVE_IN_LOG * (start := max(one[0] for one in curves)) > 0:
        calm = start  # nearly all of them blew up
    factor = _FAR_ABOVE_IN_LOG if log_y else _FAR_ABOVE
    limit = calm + (factor - 1) * max(abs(calm), calm - bottom)
    return max((peak for peak in peaks if peak <= limit), default=limit) if calm else math.inf


def _crossing(points: Sequence[Point], top: float) -> float:
    """Return the step at which a curve first goes above `top`."""
    index = next(index for index, (_, value) in enumerate(points) if value > top)
    (x0, y0), (x1, y1) = points[max(0, index - 1)], points[index]
    return x0 + (x1 - x0) * (top - y0) / (y1 - y0) if index else x1


def figure(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
