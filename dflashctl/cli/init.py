"""`dflashctl init`."""

import os
from pathlib import Path
from typing import Annotated

from dflashctl.agent.common.errors import UsageError
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag, option


def init(
    cli: Invocation,
    ssh: Annotated[str | None, option("HOST", "[user@]host[:port], or an ssh alias.")] = None,
    container: Annotated[int | None, option("ID", "The id of the Proxmox container.")] = None,
    local: Annotated[bool, flag("--local", "Run jobs on this machine.")] = False,
    python: Annotated[
        str | None, option("PATH", "The job's interpreter. Default: one that setup will create.")
    ] = None,
    command: Annotated[str | None, option("LINE", "The bash command that launch runs.")] = None,
    sudo: Annotated[bool, flag("--sudo", "Run pct through sudo.")] = False,
    ssh_config: Annotated[Path | None, option("FILE", "An ssh config file, as for ssh -F.")] = None,
    trainer: Annotated[
        bool, flag("--trainer", "Copy in the bundled trainer, with a recipe and sample data.")
    ] = False,
    recipe: Annotated[
        str | None, option("NAME", "Like --trainer, but with this recipe instead of smollm2.")
    ] = None,
    yes: Annotated[bool, flag("--yes", "Ask no questions, and make no connection.", "-y")] = False,
    force: Annotated[bool, flag("--force", "Replace existing files, keeping .bak copies.")] = False,
    schema: Annotated[bool, flag("--schema", "Only write or update hosts.schema.json.")] = False,
    host: Annotated[
        str | None, option("NAME", "A name for the host. Default: lab, or local.", "--host", "-H")
    ] = None,
    config: Annotated[
        Path | None, option("FILE", "The file to write. Default: hosts.yaml.")
    ] = None,
) -> None:
    """Write a short hosts.yaml, and a schema of it for editors.

    On a terminal, it lists the host's containers and Python environments and asks which to use.

    It asks no questions when given --container, --python, --local, --yes or --json.
    """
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
        if console.can_prompt() and not (container or python or local or yes or cli.as_json):
            operation.check_can_write(options)
            options = interview(options)
        result = operation.init(options)
    cli.show_local(result, initialized)


def _from_the_root(path: Path | None, config: Path | None) -> str | None:
    """Make the path absolute if --config is set, since it is read relative to that file."""
    if path is None:
        return None
    return os.path.abspath(path) if config and not str(path).startswith("~") else path.as_posix()
