"""The results of `deploy` and `check`."""

from rich.cells import cell_len
from rich.text import Text

from dflashctl.agent.text import count, size
from dflashctl.operations.deploy import Deployed
from dflashctl.project.checks import Fault
from dflashctl.views.console import plain

_MOST_PATHS = 20
_LONGEST_LINE = 200


def deployed(result: Deployed) -> Text:
    rows = [plain(f"  changed  {path}") for path in result["changed"]]
    rows += [plain(f"  removed  {path}") for path in result["removed"]]
    if len(rows) > _MOST_PATHS and not result["dry_run"]:
        rows[_MOST_PATHS:] = [plain(f"  and {len(rows) - _MOST_PATHS:,} more", "dim")]
    release, files = result["release"], count(result["files"], "file")
    counts = f"{files}, {len(result['changed']):,} changed, {len(result['removed']):,} removed"
    if release == result["previous"]:
        summary = (
            f"release {release} is already current: {files}, {size(result['bytes_sent'])} sent"
        )
    elif result["dry_run"]:
        summary = f"would deploy release {release}: {counts}"
    else:
        summary = f"deployed release {release}: {counts}, {size(result['bytes_sent'])} sent"
    return Text("\n").join([*rows, Text(summary, "green")])


def fault(found: Fault) -> Text:
    text = plain(f"{found['file']}:{found['line']}: ", "bold") + plain(found["message"], "not bold")
    line, column = found["text"].replace("\t", " "), found["column"]
    if line.strip():
        text += plain(f"\n    {line[:_LONGEST_LINE]}", "not bold")
        if column and column <= min(len(line) + 1, _LONGEST_LINE):
            text += Text(f"\n    {' ' * cell_len(line[: column - 1])}^", "red")
    return text
