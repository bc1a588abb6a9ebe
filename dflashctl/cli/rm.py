"""`dflashctl rm`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import DryRunOption, complete_tag, flag, option

_TAGS = "Tags, quoted globs, or a sweep's tag, which means all its trials."
_KEEP = "Leave out this tag or glob. It can be given several times."
_BEST = "Leave out the tag that reached the lowest value of this metric."


def rm(
    cli: Invocation,
    tags: Annotated[
        list[str], typer.Argument(metavar="TAG or GLOB", help=_TAGS, autocompletion=complete_tag)
    ],
    keep: Annotated[list[str] | None, option("TAG", _KEEP)] = None,
    keep_best: Annotated[str | None, option("METRIC", _BEST)] = None,
    desc: Annotated[bool, flag("--desc", "With --keep-best, the highest value wins.")] = False,
    force: Annotated[bool, flag("--force", "Do not ask.", "-f")] = False,
    dry_run: DryRunOption = False,
) -> None:
    """Delete the folders and logs of tags that have ended. It shows their size, and asks.

    The runs' records and curves stay, so `runs`, `status` and `plot` still show them.
    """
    from dflashctl.views.rm import confirm_removal, removed

    cli.after_ctrl_c = "each tag is either whole or removed: run it again to finish"
    result = cli.client.rm(
        tags,
        keep=keep or (),
        keep_best=keep_best,
        desc=desc,
        force=force,
        dry_run=dry_run,
        confirm=confirm_removal,
    )
    cli.show(result, removed)
