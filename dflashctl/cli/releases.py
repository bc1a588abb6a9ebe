"""`releases`, `rollback` and `diff`."""

from typing import Annotated

import typer

from dflashctl.cli.common import opened, report, report_each
from dflashctl.cli.options import (
    ConfigOption,
    DryRunOption,
    HostOption,
    JsonOption,
    LimitOption,
    complete_tag,
)


def _release(metavar: str, otherwise: str) -> typer.models.ArgumentInfo:
    argument: typer.models.ArgumentInfo = typer.Argument(
        metavar=metavar,
        help=f"A release, its first letters, or a tag that ran it. Else {otherwise}.",
        autocompletion=complete_tag,
    )
    return argument


def releases(
    limit: LimitOption = 20,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the releases, with the git commit of each and the tags that ran it."""
    with opened(host, config, as_json) as client:
        from dflashctl.views.releases import release_table

        report_each(
            client,
            as_json,
            lambda one: one.releases(limit=limit),
            release_table,
            lambda listed: {"releases": listed},
        )


def rollback(
    release: Annotated[str | None, _release("[RELEASE]", "the one before")] = None,
    dry_run: DryRunOption = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make an earlier release the current one. A running job is left alone."""
    with opened(host, config, as_json) as client:
        from dflashctl.views.deploy import rolled_back

        result = client.rollback(release, dry_run=dry_run)
        report(client, as_json, result, lambda done: rolled_back(done, dry_run))


def diff(
    old: Annotated[str | None, _release("[OLD]", "the current release")] = None,
    new: Annotated[str | None, _release("[NEW]", "the working tree")] = None,
    names_only: Annotated[bool, typer.Option("--name-only", help="Only list the files.")] = False,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit 1 if they differ.")] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how the working tree, a release or the release of a tag differs from another."""
    with opened(host, config, as_json) as client:
        from dflashctl.views.releases import difference

        found = report_each(
            client, as_json, lambda one: one.diff(old, new, names_only=names_only), difference
        )
    raise typer.Exit(int(exit_code and any(one["files"] for one in found)))
