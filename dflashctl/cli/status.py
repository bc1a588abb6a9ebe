"""`dflashctl status`."""

from dflashctl.cli.invocation import Invocation, exit_by_verdict
from dflashctl.cli.options import RunOption, TagOption


def status(cli: Invocation, tag: TagOption = None, run: RunOption = None) -> None:
    """Show what a run ran, its state and progress, and what went wrong."""
    from dflashctl.project.cache import remember_tags
    from dflashctl.views.status import details

    result = cli.client.status(tag, run=run)
    cli.show(result, details)
    remember_tags(cli.client.config.root, [result["tag"]])
    exit_by_verdict(result)
