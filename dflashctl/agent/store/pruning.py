"""Remove old releases, and the contents that only they used. Logs and outputs always stay."""

from __future__ import annotations

import os
import re
import shutil
import time
from itertools import islice

from ..common.requests import Retention
from .queue import entries
from .releases import Releases
from .runs import history, live_runs
from .workspace import Workspace

# Contents from an interrupted deploy are kept this long, so that a retry need not resend them.
_ORPHAN_LIFETIME = 24 * 3600


def prune(workspace: Workspace, keep: Retention) -> list[str]:
    """Remove unneeded releases and return their ids. No deploy or launch may be running."""
    if keep["runs"] is not None:
        _forget_runs(workspace, keep["runs"])
    releases = Releases(workspace)
    names, current = releases.names(), releases.current()
    needed = {*names[: keep["releases"]], *releases.earlier()[:1], current and current.release}
    needed |= {run.record["release"] for run in history(workspace)}
    needed |= {entry.record["release"] for entry in entries(workspace) if not entry.cancelled()}
    unneeded = [name for name in names if name not in needed and not releases.is_held(name)]
    if not unneeded:
        return []

    def hashes(names: list[str]) -> set[str]:
        # Several times as fast as parsing each manifest.
        texts = (releases.manifest_path(name).read_text() for name in names)
        return {found for text in texts for found in re.findall(r'"sha256": ?"(\w+)"', text)}

    released = hashes(unneeded)
    # Manifests first, so that an interruption leaves no release that lacks a file.
    for name in unneeded:
        releases.manifest_path(name).unlink()
    for name in set(os.listdir(workspace.objects)) - hashes(releases.names()):
        path = workspace.objects / name
        if name in released or time.time() - path.stat().st_mtime > _ORPHAN_LIFETIME:
            path.unlink()
    return unneeded


def _forget_runs(workspace: Workspace, limit: int) -> None:
    runs = list(history(workspace))
    latest_of_tag = {run.tag: run.id for run in reversed(runs)}
    kept = {*latest_of_tag.values(), *(run.id for run in live_runs(workspace))}
    for run in islice(runs, limit, None):
        if run.id not in kept:
            (run.folder / "run.json").unlink()  # first, so that no reader finds half a run
            shutil.rmtree(run.folder)
    oldest = min(run.number for run in runs[:limit]) if len(runs) >= limit else 0
    for entry in entries(workspace):
        if entry.number < oldest and not entry.waiting():
            entry.path.unlink()
