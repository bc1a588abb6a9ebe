"""`dflashctl resume`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import complete_tag

_TAGS = "Resume these tags, however long ago they were lost. Default: what the last shutdown lost."


def resume(
    cli: Invocation,
    tags: Annotated[
        list[str] | None,
        typer.Argument(metavar="TAG or GLOB", help=_TAGS, autocompletion=complete_tag),
    ] = None,
) -> None:
    """Start again, in order, the runs and the queue that a shutdown or crash of the host lost.

    Each keeps its release, arguments and folder. A run that was stopped on purpose stays stopped.
    """
    from dflashctl.agent.common.messages import BAD_STATES
    from dflashctl.views.resume import resumed

    cli.after_ctrl_c = "run it again to resume the rest: nothing is started twice"
    result = cli.client.resume(tags or ())
    cli.show(result, resumed)
    failed = any(status["state"] in BAD_STATES for status in result["resumed"])
    raise typer.Exit(int(failed or bool(result["not_resumed"])))
