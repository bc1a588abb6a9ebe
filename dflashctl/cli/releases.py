"""`dflashctl releases`."""

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import LimitOption


def releases(cli: Invocation, limit: LimitOption = 20) -> None:
    """List the releases, with the git commit of each and the tags that ran it."""
    from dflashctl.views.releases import release_table

    cli.show_each(
        lambda host: host.releases(limit=limit), release_table, lambda found: {"releases": found}
    )
