"""The table of releases, and the difference between two."""

import sys
import time

from rich.console import RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from dflashctl.agent.common.messages import ReleaseInfo
from dflashctl.agent.common.text import size, some
from dflashctl.operations.diff import Difference, FileChange
from dflashctl.views.console import plain, table
from dflashctl.views.deploy import commit
from dflashctl.views.status import launch_text

_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}


def release_table(releases: list[ReleaseInfo]) -> RenderableType:
    if not releases:
        return Text("no releases yet")
    headings = ("", "release", "deployed", "commit", "files", "size", "tags")
    rows = table(headings, figures=("files", "size"), folding=("commit", "tags"))
    for one in releases:
        rows.add_row(
            "*" if one["current"] else "",
            Text(one["release"], "bold green" if one["current"] else ""),
            time.strftime("%m-%d %H:%M", time.localtime(one["created"])),
            plain(commit(one["git"])),
            f"{one['files']:,}",
            size(one["bytes"]),
            plain(some(one["tags"])),
        )
    return rows


def difference(result: Difference) -> RenderableType:
    launch = [
        plain(f"{side} {change['key']}: {launch_text(change['key'], value) or '(none)'}", style)
        for change in result["launch"]
        for side, value, style in (("old", change["old"], "red"), ("new", change["new"], "green"))
    ]
    if launch and not result["files"]:
        return Text("\n").join([*launch, Text(f"both have the files of release {result['old']}")])
    if not result["files"]:
        return Text(f"{result['old']} and {result['new'] or 'the working tree'} do not differ")
    if not sys.stdout.isatty():  # exact bytes, so that `patch` can apply it
        texts = [f"{line.plain}\n" for line in launch]
        texts += [file["diff"] or f"{_lines(file)[0].plain}\n" for file in result["files"]]
        return Segments(map(Segment, texts))
    return Text("\n").join([*launch, *(line for file in result["files"] for line in _lines(file))])


def _lines(file: FileChange) -> list[Text]:
    if not file["diff"]:
        return [plain(f"{file['change']:8} {file['path']}", "bold")]
    return [
        plain(line, next((style for mark, style in _STYLES.items() if line.startswith(mark)), ""))
        for line in file["diff"].replace("\r", "^M").removesuffix("\n").split("\n")
    ]
