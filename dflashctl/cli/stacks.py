"""`dflashctl stacks`."""

from typing import Annotated

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import TagOption, flag


def stacks(
    cli: Invocation,
    tag: TagOption = None,
    saved: Annotated[
        bool, flag("--saved", "Show the stacks saved when the run stalled or a thread died.")
    ] = False,
) -> None:
    """Show the stack of each of the job's threads, without disturbing the job."""
    from dflashctl.views.stacks import full_stacks

    cli.show_each(lambda host: host.stacks(tag, saved=saved), full_stacks)
