"""`dflashctl runs`."""

from typing import Annotated

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import LimitOption, tag_option


def runs(
    cli: Invocation,
    tag: Annotated[str | None, tag_option("List only this tag's runs.")] = None,
    limit: LimitOption = 20,
) -> None:
    """List the runs and queued launches, newest first, with each one's last loss and verdict."""
    from dflashctl.project.cache import remember_tags
    from dflashctl.views.runs import run_table

    listed = cli.show_each(
        lambda host: host.runs(tag, limit=limit), run_table, lambda found: {"runs": found}
    )
    remember_tags(cli.client.config.root, (run["tag"] for found in listed for run in found))
