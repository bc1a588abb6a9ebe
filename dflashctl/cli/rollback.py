"""`dflashctl rollback`."""

from typing import Annotated

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import DryRunOption, release_argument


def rollback(
    cli: Invocation,
    release: Annotated[str | None, release_argument("[RELEASE]", "the previous release")] = None,
    dry_run: DryRunOption = False,
) -> None:
    """Make an earlier release the current one. A running job is left alone."""
    from dflashctl.views.deploy import rolled_back

    result = cli.client.rollback(release, dry_run=dry_run)
    cli.show(result, lambda done: rolled_back(done, dry_run))
