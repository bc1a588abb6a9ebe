"""`dflashctl runs`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import complete_tag, flag, option

_TAG = "List only a tag, a glob in quotes, or a sweep. Repeatable."
_METRIC = "Show this metric's last value. Repeatable."
_SORT = "Rank all matching runs by the lowest value that this metric ever had."


def runs(
    cli: Invocation,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", "-t", metavar="GLOB", help=_TAG, autocompletion=complete_tag),
    ] = None,
    metrics: Annotated[list[str] | None, option("METRIC", _METRIC, "--metric")] = None,
    sort: Annotated[str | None, option("METRIC", _SORT)] = None,
    desc: Annotated[bool, flag("--desc", "Rank by the highest value instead.")] = False,
    limit: Annotated[
        int,
        typer.Option(
            "--limit", "-n", metavar="N", min=1, max=100_000, help="Show the newest or best N."
        ),
    ] = 20,
) -> None:
    """List runs and queued launches, with the arguments that differ, metrics and verdicts."""
    from dflashctl.project.cache import remember_tags
    from dflashctl.views.console import notice
    from dflashctl.views.runs import RunTable

    listed = cli.show_each(
        lambda host: host.runs(tags, limit=limit, metrics=metrics or (), sort=sort, desc=desc),
        lambda found: RunTable(found, metrics or (), sort, desc),
        lambda found: {"runs": found},
    )
    if tags and not cli.as_json and any(len(found) == limit > 1 for found in listed):
        notice(f"these are the {'best' if sort else 'newest'} {limit}; --limit shows more")
    remember_tags(cli.client.config.root, (run["tag"] for found in listed for run in found))
