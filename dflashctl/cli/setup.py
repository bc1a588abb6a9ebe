"""`setup`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.errors import CheckFailed, UsageError
from dflashctl.cli.common import ConfigOption, HostOption, JsonOption, opened

_AFTER_CTRL_C = "an apt-get or pip that has begun finishes on the host: run setup again to go on"


def setup(
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="A requirements file or a pyproject.toml; may repeat. "
            "Else the project's requirements.txt, else its pyproject.toml.",
        ),
    ] = None,
    extras: Annotated[
        list[str] | None,
        typer.Option(
            "--extra", metavar="NAME", help="Also this extra of pyproject.toml; may repeat."
        ),
    ] = None,
    no_environment: Annotated[
        bool, typer.Option("--no-environment", help="Install only the system's packages.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Carry out the plan unasked.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Install what a Debian or Ubuntu host lacks: Python, tmux, a compiler and the requirements.

    It shows its plan and asks. It never changes a Proxmox node or a driver.

    The requirements go into the environment of `python` in hosts.yaml, which it makes if need be.
    """
    with opened(host, config, as_json, _AFTER_CTRL_C) as connection:
        from dflashctl.operations import setup as operation
        from dflashctl.views import console, prompts
        from dflashctl.views.setup import setup_plan, setup_result

        if no_environment and (files or extras):
            raise UsageError("--no-environment installs no requirements", "drop --from and --extra")
        names = [name.strip() for extra in extras or () for name in extra.split(",")]
        plan = operation.plan(connection, files or (), names, environment=not no_environment)
        console.show(setup_plan(plan), console.err if as_json else console.out)
        wanted = bool(plan["steps"]) and not dry_run
        agreed = wanted and (yes or (prompts.can_prompt() and prompts.agree("Go ahead?")))
        if agreed:
            result = operation.apply(connection, plan, console.notice)
            if not as_json:
                console.show(setup_result(result))
        if as_json:
            console.show_json({"host": connection.config.name, **plan, "applied": agreed})
        if wanted and not agreed:
            console.notice("nothing was changed: --yes carries out this plan")
            raise typer.Exit(CheckFailed.exit_code)
