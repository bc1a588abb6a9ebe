"""What takes the space in a workspace."""

from rich.text import Text

from dflashctl.agent.common.requests import DiskUsage
from dflashctl.agent.common.text import size
from dflashctl.views.console import first_lines, plain

_LABELS = {
    "tags": "the tags' folders, in runs/",
    "logs": "the tags' logs",
    "saved": "saved/, from --fresh and from edited files",
    "data": "data/, from push",
    "releases": "releases",
    "records": "records and curves",
    "other": "other files",
}
_MAX_OTHERS = 5


def disk_usage(usage: DiskUsage, limit: int) -> Text:
    tags = [
        (one["bytes"], one["tag"] + (" (live)" if one["live"] else "")) for one in usage["tags"]
    ]
    logs = [(one["log_bytes"], one["tag"]) for one in usage["tags"]]
    details = {
        "tags": _largest(tags, limit),
        # Most logs are small, so only those that matter to the total are named.
        "logs": _largest(logs, min(limit, sum(20 * n > usage["bytes"] for n, _ in logs))),
        "other": _largest([(one["bytes"], one["path"]) for one in usage["other"]], _MAX_OTHERS),
    }
    lines = []
    for part, taken in usage["parts"].items():
        lines += [_line(taken, _LABELS[part], "bold"), *details.get(part, [])]
    lines.append(_line(usage["bytes"], f"in all, in {usage['workspace']}", "bold"))
    for disk in usage["disks"]:
        label = f"free of {size(disk['bytes'])}, on the disk of {disk['path']}"
        lines.append(_line(disk["free"], label, "bold"))
    skipped = [f"not counted: {one['path']}: {one['reason']}" for one in usage["skipped"]]
    return Text("\n").join([*lines, *first_lines(skipped, _MAX_OTHERS, indent="")])


def _largest(entries: list[tuple[int, str]], limit: int) -> list[Text]:
    entries = sorted(entries, key=lambda entry: -entry[0])
    lines = [_line(taken, f"  {name}") for taken, name in entries[:limit]]
    if lines and (rest := entries[limit:]):
        lines.append(_line(sum(taken for taken, _ in rest), f"  {len(rest):,} more", "dim"))
    return lines


def _line(taken: int, label: str, style: str = "") -> Text:
    return plain(f"{size(taken):>9}  {label}", style)
