"""`dflashctl stop`."""

from typing import Annotated, Any

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import NowOption, flag, option, tag_option


def stop(
    cli: Invocation,
    tag: Annotated[
        str | None, tag_option("Stop this tag's run and queue. It may be a glob, or a sweep's tag.")
    ] = None,
    session: Annotated[
        str | None, option("NAME", "Stop the run in this tmux session, and its queue.")
    ] = None,
    queued: Annotated[bool, flag("--queued", "Only cancel queued launches.")] = False,
    every: Annotated[bool, flag("--all", "Stop every live run, and cancel the queue.")] = False,
    now: NowOption = False,
    force: Annotated[bool, flag("--force", "Stop another person's run without asking.")] = False,
) -> None:
    """Stop a run and all of its processes, giving it time to save a checkpoint."""
    from rich.text import Text

    from dflashctl.views.console import notice
    from dflashctl.views.prompts import confirm
    from dflashctl.views.status import verdict

    result = cli.client.stop(
        tag, session=session, now=now, queued=queued, all=every, force=force, confirm=confirm
    )
    if not result["stopped"]:
        notice("nothing is queued" if queued else "no live run to stop")
    done = {"stopped": result["stopped"], "cancelled": result["cancelled"], "runs": result["runs"]}
    several = Text("\n").join(map(verdict, result["runs"])) if len(result["runs"]) > 1 else None
    if result["status"] or cli.as_json:
        status: Any = result["status"] or {"tag": None, "state": None}
        cli.show(status, lambda one: several or verdict(one), lambda keys: {**keys, **done})
