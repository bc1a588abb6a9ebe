"""Finish the removal of a tag, for `rm` or for the tag's next launch. Any step can be repeated."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from pathlib import Path

from ..common.files import read_record, write_record
from ..common.redaction import redact_all
from ..common.trees import delete_tree
from ..store import formats, unfinished
from ..store.checkout import Checkout
from ..store.context import Context
from ..store.curves import RunCurves
from ..store.runs import Run, history
from ..store.tag_files import Trash, all_trash, has_verdict, logs_by_tag, save_verdict
from .judge import Judge
from .ranking import extremes_of

# For the part of a log that its supervisor never read. Launches wait meanwhile.
_CPU_SECONDS = 20.0


def finish_removals(context: Context, tag: str) -> None:
    """Finish what an interrupted `rm` began on this tag. The caller holds the lock of launches."""
    for trash in all_trash(context.workspace):
        if trash.tag == tag:
            empty(trash)
            if problem := finish(context, trash, logs_by_tag(context.workspace)[tag]):
                context.notice(f"an earlier `rm` of {tag} could not delete {problem}")


def empty(trash: Trash) -> None:
    """Delete the outputs, which may take long and needs no lock. `finish` names any that stay."""
    with suppress(OSError):  # it is a link, or another process has finished it
        delete_tree(trash.path, keep_top=True)


def finish(context: Context, trash: Trash, logs: list[Path]) -> str | None:
    """Save what the logs say, and delete them and the trash. Return what stayed and why, if any.

    The caller holds the lock of launches, and has emptied the trash to make room.
    """
    if not os.path.lexists(trash.path):
        return None
    workspace = context.workspace
    every = list(history(workspace, trash.tag))
    runs = list(dropwhile(lambda run: run.id != trash.run, every))
    if len(runs) < len(every):  # the tag was launched again, and its newer logs stay
        logs = [run.log() for run in runs if run.record["old_log"] and not has_verdict(run)]
    else:
        Checkout(context, workspace.tag_folder(trash.tag)).ledger.unlink(missing_ok=True)
    for run in runs:
        unfinished.discard(workspace, run.id)
        if not has_verdict(run):
            _outlive_the_log(run)
    problems = [delete_tree(log) for log in logs if log.parent.is_dir()]
    return next(filter(None, problems), None) or delete_tree(trash.path)


def _outlive_the_log(run: Run) -> None:
    """Store what the log says of the run. Its supervisor may have died, or found the disk full."""
    writes: list[Callable[[], None]] = []
    stored = read_record(run.curves_path, shape=formats.CURVES)
    if not (stored and stored["log"]):
        record = stored or {"hook": {}, "loss_name": None, "hook_leads": False}
        record["log"] = redact_all(RunCurves(run).read(final=True))
        writes.append(partial(write_record, run.curves_path, record))
    extremes_of(run)
    judge = Judge(run)
    judge.cpu_seconds = _CPU_SECONDS
    writes.append(partial(save_verdict, run, judge.status()))
    for write in writes:
        try:
            write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            run.release_reserve()
            run.log().unlink(missing_ok=True)  # it is what fills the disk, and it has been read
            write()
