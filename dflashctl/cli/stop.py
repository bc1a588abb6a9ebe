"""`dflashctl stop`."""

from typing import Annotated, Any

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import NowOption, flag, option, tag_option


def stop(
    cli: Invocation,
    tag: Annotated[str | None, tag_option("Stop this tag's run and its queued launches.")] = None,
    session: Annotated[
        str | None, option("NAME", "Stop the run in this tmux session, and its queue.")
    ] = None,
    queued: Annotated[bool, flag("--queued", "Only cancel queued launches.")] = False,
    now: NowOption = False,
) -> None:
    """Stop a run and all of its processes, giving it time to save a checkpoint."""
    from dflashctl.views.console import notice
    from dflashctl.views.status import verdict

    result = cli.client.stop(tag, session=session, now=now, queued=queued)
    if not result["stopped"]:
        notice("nothing is queued" if queued else "no live run to stop")
    done = {"stopped": result["stopped"], "cancelled": result["cancelled"]}
    if result["status"] or cli.as_json:
        status: Any = result["status"] or {"tag": None, "state": None}
        cli.show(status, verdict, lambda keys: {**keys, **done})
