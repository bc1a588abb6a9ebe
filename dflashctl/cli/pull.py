"""`pull`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.cli.common import opened, report
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption, TagOption


def pull(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Files, folders or quoted globs in the tag's folder. Else all that the job wrote.",
        ),
    ] = None,
    tag: TagOption = None,
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Else outputs/<tag>/ in the project.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Fetch the tag's log.")] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fetch a tag's outputs: verified, resumable, and only what is not here yet."""
    with opened(host, config, as_json, "pull again to go on from here") as client:
        from dflashctl.views.pull import bars, pulled

        with bars() as on_progress:
            result = client.pull(paths or (), tag=tag, to=to, log=log, on_progress=on_progress)
        report(client, as_json, result, pulled)
