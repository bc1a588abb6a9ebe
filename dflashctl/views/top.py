"""One host's panel in `top`. When space is short, the log's tail goes first, then the curves."""

from itertools import chain

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.segment import Segment, SegmentLines
from rich.table import Table
from rich.text import Text

from dflashctl.agent.common.messages import RunOverview
from dflashctl.config.owner import owner_name
from dflashctl.operations.top import HostReport
from dflashctl.views.console import out, plain
from dflashctl.views.gpus import gpu_lines
from dflashctl.views.plot_terminal import LABELS, Chart
from dflashctl.views.status import finding_lines, headline, metrics_text

_MIN_CHART, _MAX_CHART = 5, 12
_MIN_TAIL = 3
_PRINTED_LINES = 16


def host_panel(
    report: HostReport, height: int | None = None, connecting: bool = False
) -> RenderableType:
    """Return a host's panel, in at most `height` lines if that is given."""
    rule = Rule(plain(f"{report['host']}: {report['place']}", "bold"), align="left", style="dim")
    if connecting or report["error"]:
        rows = [Text("connecting...", "dim")] if connecting else _error(report)
        return _cut(Group(rule, *rows), height)
    runs, gpus = report["runs"], gpu_lines(report)
    verdicts = [[_title(run), *finding_lines(run["findings"]), *_metrics(run)] for run in runs]
    room = _PRINTED_LINES
    if height is not None:
        for line in chain(gpus, *verdicts):
            line.no_wrap, line.overflow = True, "ellipsis"
        fixed = 1 + sum(map(len, verdicts)) + len(gpus)
        room = (height - fixed) // max(1, len(runs))
    parts: list[RenderableType] = [rule] if runs else [rule, Text("no runs yet", "dim")]
    for run, verdict in zip(runs, verdicts, strict=True):
        parts += [*verdict, *_details(run, room)]
    return _cut(Group(*parts, *gpus), height)


def needed_height(report: HostReport) -> int | None:
    """Return the height of a panel with no runs, which has no use for more lines."""
    return None if report["runs"] else len(_lines(host_panel(report)))


def _error(report: HostReport) -> list[Text]:
    error = Text.assemble(("error: ", "bold red"), plain(report["error"] or ""))
    return [error, plain(f"  {report['hint']}", "cyan")]


def _title(run: RunOverview) -> Text:
    """Return the headline, which begins with the owner if that is someone else."""
    if run["owner"] in (None, owner_name()):
        return headline(run)
    return Text.assemble(plain(f"{run['owner']}'s ", "magenta"), headline(run))


def _metrics(run: RunOverview) -> list[Text]:
    return [plain(f"  {metrics_text(run['metrics'])}")] if run["metrics"] else []


def _details(run: RunOverview, room: int) -> list[RenderableType]:
    curves = {"loss": run["curves"]["loss"], "tokens_per_s": run["curves"]["tokens_per_s"]}
    curves = {name: points for name, points in curves.items() if points}
    parts: list[RenderableType] = []
    if curves and room >= _MIN_CHART:
        height = max(_MIN_CHART, min(_MAX_CHART, room - _MIN_TAIL, room * 3 // 5))
        grid = Table.grid(expand=True, padding=(0, 2))
        for _ in curves:
            grid.add_column(ratio=1)
        grid.add_row(*(Chart({name: one}, LABELS[name], height) for name, one in curves.items()))
        parts, room = [grid], room - height
    for line in run["tail"][-room:] if room > 0 else []:
        text = plain(f"  {line}", "dim")
        text.no_wrap, text.overflow = True, "ellipsis"
        parts.append(text)
    return parts


def _lines(renderable: RenderableType) -> list[list[Segment]]:
    return out.render_lines(renderable, out.options.update(height=None), pad=False)


def _cut(renderable: RenderableType, height: int | None) -> RenderableType:
    return renderable if height is None else SegmentLines(_lines(renderable)[:height], True)
