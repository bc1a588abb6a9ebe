"""The host's half of `du`."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..common import requests
from ..common.files import nearest_existing
from ..common.requests import DiskSpace, DiskUsage, PathUsage, TagUsage
from ..common.trees import Meter
from ..launch.caches import mount_points
from ..store.context import Context, handles
from ..store.runs import live_runs
from ..store.tag_files import all_trash, logs_by_tag, names_in
from ..store.tags import latest_ids
from ..store.workspace import Workspace


@handles(requests.DISK_USAGE)
def disk_usage(context: Context, _: None) -> DiskUsage:
    workspace, meter = context.workspace, Meter(mount_points())
    counted: set[Path] = set()

    def measure(*paths: Path) -> int:
        context.pause(0)
        counted.update(paths)
        return meter.measure(*paths)

    def rest_of(folder: Path) -> list[Path]:
        return [folder / name for name in names_in(folder) if folder / name not in counted]

    # These come first, so that a file which tags share with them by a hard link counts here.
    data, releases = (
        measure(workspace.data),
        measure(workspace.objects, workspace.releases),
    )
    logs, live = logs_by_tag(workspace), {run.tag for run in live_runs(workspace)}
    tags: list[TagUsage] = []
    for tag in latest_ids(workspace):
        if os.path.lexists(folder := workspace.tag_folder(tag)) or logs[tag]:
            sizes = measure(folder), measure(*logs[tag])
            tags.append(TagUsage(tag=tag, bytes=sizes[0], log_bytes=sizes[1], live=tag in live))
    trash = all_trash(workspace)
    for one in trash[:1]:
        context.notice(f"an `rm` has not finished; to finish it: dflashctl rm {one.tag}")
    parts = {
        "tags": sum(one["bytes"] for one in tags) + measure(*(one.path for one in trash)),
        "logs": sum(one["log_bytes"] for one in tags),
        "saved": measure(workspace.saved),
        "data": data,
        "releases": releases,
        "records": measure(*rest_of(workspace.private)),
    }
    counted |= {workspace.private, workspace.tags, workspace.old_logs}
    rest = [*rest_of(workspace.root), *rest_of(workspace.tags), *rest_of(workspace.old_logs)]
    other = [PathUsage(path=str(p.relative_to(workspace.root)), bytes=measure(p)) for p in rest]
    parts["other"] = sum(one["bytes"] for one in other)
    return {
        "workspace": str(workspace.root),
        "bytes": sum(parts.values()),
        "parts": parts,
        "tags": sorted(tags, key=lambda one: -one["bytes"] - one["log_bytes"]),
        "other": sorted(other, key=lambda one: -one["bytes"]),
        "skipped": [{"path": path, "reason": why} for path, why in meter.skipped.items()],
        "disks": _disks(workspace),
    }


def _disks(workspace: Workspace) -> list[DiskSpace]:
    disks: dict[int, DiskSpace] = {}
    for folder in (workspace.root, workspace.tags, workspace.data, workspace.saved):
        path = nearest_existing(folder)
        total, _, free = shutil.disk_usage(path)
        disks.setdefault(path.stat().st_dev, DiskSpace(path=str(path), bytes=total, free=free))
    return list(disks.values())
