"""`dflashctl status`."""

from dflashctl.cli.invocation import Invocation, exit_by_verdict
from dflashctl.cli.options import TagOption


def status(cli: Invocation, tag: TagOption = None) -> None:
    """Show a run's state, its progress, and what went wrong."""
    from dflashctl.project.cache import remember_tags
    from dflashctl.views.status import details

    result = cli.client.status(tag)
    cli.show(result, details)
    remember_tags(cli.client.config.root, [result["tag"]])
    exit_by_verdict(result)
