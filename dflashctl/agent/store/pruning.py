"""Remove old releases, and the contents that only they used. Logs and outputs always stay."""

from __future__ import annotations

import os
import shutil
import time

from ..common.errors import HostError
from ..common.files import damage
from ..common.requests import Retention
from ..common.text import some
from . import unfinished
from .index import Index, number_of
from .queue import QueuedLaunch
from .releases import Releases
from .runs import Run, live_runs
from .workspace import Workspace

# Contents from an interrupted deploy are kept this long, so that a retry need not resend them.
_ORPHAN_LIFETIME = 24 * 3600
# Pruning reads every manifest, so among many releases it waits until it can remove this share.
_SMALLEST_SHARE = 0.01


def prune(workspace: Workspace, keep: Retention) -> list[str]:
    """Remove unneeded releases and return their ids. No deploy or launch may be running."""
    releases, index = Releases(workspace), Index.of(workspace)
    ticketed = set(unfinished.ids(workspace))
    for unknown in {*index.runs, *index.queue} - index.summaries.keys():
        _ = Run.load(workspace, unknown) or QueuedLaunch.load(workspace, unknown)  # notes damage
    if keep["runs"] is not None:
        _forget_runs(workspace, keep["runs"], ticketed)
        index = Index.of(workspace)
    names, current = releases.names(), releases.current()
    needed = {*names[: keep["releases"]], *releases.earlier()[:1], current and current.release}
    needed |= releases.set_aside()
    needed |= {launch.release for launch in index.known([*index.runs, *ticketed])}
    spare = set(names) - needed
    for queued in index.where(index.queue, lambda launch: launch.release in spare):
        if (entry := QueuedLaunch.load(workspace, queued)) and not entry.cancelled():
            spare.discard(entry.spec["release"])
    _require_no_damage()
    if len(spare) < int(len(names) * _SMALLEST_SHARE):
        return []
    unneeded = [name for name in names if name in spare and not releases.is_held(name)]
    if not unneeded:
        return []

    def hashes(names: set[str]) -> set[str]:
        return {entry["sha256"] for name in names for entry in releases.manifest(name).values()}

    released, used = hashes({*unneeded}), hashes({*names} - {*unneeded})
    _require_no_damage()
    # Manifests first, so that an interruption leaves no release that lacks a file.
    for name in unneeded:
        releases.manifest_path(name).unlink()
    for name in set(os.listdir(workspace.objects)) - used:
        path = workspace.objects / name
        if name in released or time.time() - path.stat().st_mtime > _ORPHAN_LIFETIME:
            path.unlink()
    return unneeded


def _forget_runs(workspace: Workspace, limit: int, ticketed: set[str]) -> None:
    kept = ticketed | {run.id for run in live_runs(workspace)}
    index = Index.of(workspace)
    tags = {one: known.tag for one in index.runs if (known := index.summaries.get(one))}
    ids = list(tags)
    latest = {tag: one for one, tag in reversed(tags.items())}
    old = [one for one in ids[limit:] if one not in kept and one != latest[tags[one]]]
    for one in {*old, *(latest[tags[one]] for one in old)}:
        Run.load(workspace, one)  # notes damage, and refuses a higher format
    oldest = min(map(number_of, ids[:limit])) if len(ids) >= limit else 0
    queue = [one for one in index.queue if number_of(one) < oldest and one not in kept]
    entries = [QueuedLaunch.load(workspace, one) for one in queue]
    _require_no_damage()
    for one in old:
        # run.json goes first, so that no reader finds half a run.
        (workspace.records / one / "run.json").unlink(missing_ok=True)
        shutil.rmtree(workspace.records / one)
    for entry in entries:
        if entry and not entry.waiting():
            entry.path.unlink()


def _require_no_damage() -> None:
    if damage.paths:
        raise HostError(
            "pruning is put off, since a damaged record may need what it would remove",
            f"remove {some(sorted(map(str, damage.paths)))} if this is said again",
        )
