"""Where each tag's logs are, and what `rm` leaves in place of a tag's files.

`rm` renames the tag's folder to a hidden name, and from that moment the tag counts as removed.
The hidden folder stays until each of its runs has a removed.json and its logs are gone.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import NotFound
from ..common.files import read_record, write_record
from ..common.messages import RunStatus
from ..common.redaction import redact_all
from ..common.shapes import NUMBER
from .runs import Launch, Run
from .workspace import Workspace

_LOG = re.compile(r"train_(.+)\.log")
_OLD_LOG = re.compile(r"train_(.+)\.\d{8}-\d{6}(?:-\d+)?\.log")
_TRASH = re.compile(r"\.removed\.(\d+-\w+)\.(.+)")
# The keys of a status that depend on the log.
_VERDICT = {
    "state": ("succeeded", "failed", "stopped", "lost"),
    "findings": [dict.fromkeys(["id", "severity", "message", "advice"], str)],
    "progress": dict,
    "metrics": {str: (*NUMBER, None)},
    "failed_at": (*NUMBER, None),
}


class Trash(NamedTuple):
    """The folder of a removed tag, which has not been deleted yet."""

    path: Path
    run: str  # the id of the tag's latest run at that time
    tag: str


def names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def logs_by_tag(workspace: Workspace) -> dict[str, list[Path]]:
    """Find logs by their names, since `keep_runs` may have deleted the records of earlier runs."""
    logs = defaultdict(list)
    for folder, pattern in ((workspace.root, _LOG), (workspace.old_logs, _OLD_LOG)):
        for match in filter(None, map(pattern.fullmatch, names_in(folder))):
            if not (path := folder / match[0]).is_dir():
                logs[match[1]].append(path)
    return logs


def trash_of(run: Launch) -> Trash:
    return Trash(run.workspace.tags / f".removed.{run.id}.{run.tag}", run.id, run.tag)


def all_trash(workspace: Workspace) -> list[Trash]:
    matches = filter(None, map(_TRASH.fullmatch, names_in(workspace.tags)))
    return [Trash(workspace.tags / match[0], match[1], match[2]) for match in matches]


def is_removed(one: Launch) -> bool:
    # In this order, since the record is written before the trash goes.
    return os.path.lexists(trash_of(one).path) or has_verdict(one)


def require_not_removed(one: Launch, wanted: str) -> None:
    """Raise NotFound if `rm` has taken the files of this run. `wanted` is "log" or "folder"."""
    if is_removed(one):
        raise NotFound(
            f"the {wanted} of {one.tag} (run {one.number}) was removed by `dflashctl rm`",
            "`status`, `diagnose` and `plot` still show how it went; "
            f"to run it again: dflashctl launch --from {one.number}",
        )


def has_verdict(one: Launch) -> bool:
    return _verdict_path(one).exists()


def save_verdict(run: Run, status: RunStatus) -> None:
    masked = redact_all(status)
    write_record(_verdict_path(run), {key: masked[key] for key in _VERDICT})


def with_saved_verdict(run: Run, status: RunStatus) -> RunStatus:
    """Return the status of a removed run as it was while it had a log, and any other as it is."""
    if not is_removed(run):
        return status
    saved = read_record(_verdict_path(run), shape=_VERDICT) or {}
    kept: Any = {**status, **{key: saved[key] for key in _VERDICT if saved}, "removed": True}
    for found in kept["findings"]:
        if found["id"] == "lost":
            found["advice"] = "`dflashctl rm` has removed its folder, so it cannot be resumed"
    whole: RunStatus = kept
    return whole


def _verdict_path(one: Launch) -> Path:
    return one.workspace.records / one.id / "removed.json"
