"""The host's half of `stacks`."""

from __future__ import annotations

from ..common import requests
from ..common.errors import UsageError
from ..common.messages import StacksReport
from ..common.requests import StacksQuery
from ..health.stacks import take_stacks
from ..store.context import Context, handles
from ..store.lookup import require_run


@handles(requests.STACKS)
def stacks(context: Context, query: StacksQuery) -> StacksReport:
    run = require_run(context, query["tag"])
    if not query["saved"] and (report := take_stacks(run, context.place))["processes"]:
        return report
    if saved := run.saved_stacks():
        return saved
    if query["saved"]:
        raise UsageError(f"no stacks of {run.tag} were saved", "drop --saved to see them now")
    raise UsageError(
        f"no process of {run.tag} is left, and no stacks were saved",
        "see how it ended: dflashctl diagnose",
    )
