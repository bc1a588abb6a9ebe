"""`init`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.common.errors import UsageError
from dflashctl.cli.common import reporting
from dflashctl.cli.options import JsonOption


def init(
    ssh: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="user@host:port, just a host, or an ssh alias."),
    ] = None,
    container: Annotated[
        int | None, typer.Option(metavar="ID", help="The id of the Proxmox container.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Jobs run on this machine.")] = False,
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The job's interpreter. Else one that setup will make."),
    ] = None,
    command: Annotated[
        str | None, typer.Option(metavar="LINE", help="The bash command line that launch runs.")
    ] = None,
    sudo: Annotated[bool, typer.Option("--sudo", help="Run pct through sudo.")] = False,
    ssh_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Another ssh config, as ssh -F takes.")
    ] = None,
    trainer: Annotated[
        bool,
        typer.Option(
            "--trainer", help="Copy in the bundled trainer, a recipe, its data and requirements."
        ),
    ] = False,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="As --trainer, with this recipe in place of smollm2."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Ask nothing, and make no connection.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that exist, keeping a .bak of each.")
    ] = False,
    schema: Annotated[
        bool, typer.Option("--schema", help="Only write hosts.schema.json, as after an upgrade.")
    ] = False,
    host: Annotated[
        str | None,
        typer.Option("--host", "-H", metavar="NAME", help="The host's name. Else lab, or local."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The file to write. Else hosts.yaml in this folder."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a short hosts.yaml, and its schema for editors.

    On a terminal it lists the host's containers and Python environments, and asks.

    It asks nothing once it has --container, --python, --local, --yes or --json.
    """
    with reporting(as_json):
        from dflashctl.cli.init_prompts import interview
        from dflashctl.operations import init as operation
        from dflashctl.views import console
        from dflashctl.views.init import initialized

        if local and (ssh or container):
            raise UsageError("--local goes with neither --ssh nor --container", "drop one of them")
        options = operation.InitOptions(
            path=config or Path("hosts.yaml"),
            name=host,
            ssh=ssh,
            ssh_config=_from_the_root(ssh_config, config),
            container=container,
            sudo=sudo,
            python=python,
            command=command,
            recipe=recipe or (operation.DEFAULT_RECIPE if trainer else None),
            force=force,
        )
        if schema:
            result = operation.refresh_schema(options.path, force)
        else:
            operation.check_clear(options)
            if console.can_prompt() and not (container or python or local or yes or as_json):
                options = interview(options)
            result = operation.init(options)
        if as_json:
            console.show_json(result)
        else:
            console.show(initialized(result))


def _from_the_root(path: Path | None, config: Path | None) -> str | None:
    """In hosts.yaml a relative path starts at that file, which --config may put elsewhere."""
    if path is None:
        return None
    return os.path.abspath(path) if config and not str(path).startswith("~") else path.as_posix()
