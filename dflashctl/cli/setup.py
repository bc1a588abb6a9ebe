"""`setup`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.cli.common import opened
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption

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
    with opened(host, config, as_json, _AFTER_CTRL_C) as client:
        from dflashctl.views import console, prompts
        from dflashctl.views.setup import setup_plan, setup_result

        if no_environment and (files or extras):
            raise UsageError("--no-environment installs no requirements", "drop --from and --extra")
        names = [name.strip() for extra in extras or () for name in extra.split(",")]
        plans = client.everywhere(
            lambda one: one.plan_setup(files or (), extras=names, environment=not no_environment)
        )
        labels = console.labels(list(plans)) if client.is_group else {}
        for name, plan in plans.items():
            label = console.plain(labels.get(name, ""), "bold")
            console.show(label + setup_plan(plan), console.err if as_json else console.out)
        wanted = any(plan["steps"] for plan in plans.values()) and not dry_run
        agreed = wanted and (yes or (console.can_prompt() and prompts.agree("Go ahead?")))
        if agreed:
            results = client.everywhere(
                lambda one: one.apply_setup(
                    plans[one.name], lambda line: console.notice(labels.get(one.name, "") + line)
                )
            )
            for name, result in results.items() if not as_json else ():
                console.show(console.plain(labels.get(name, ""), "bold") + setup_result(result))
        if as_json:
            members = [{"host": name, **plan, "applied": agreed} for name, plan in plans.items()]
            of_a_group = {"host": client.name, "applied": agreed, "members": members}
            console.show_json(of_a_group if client.is_group else members[0])
        if wanted and not agreed:
            console.notice("nothing was changed: --yes carries out this plan")
            raise typer.Exit(CheckFailed.exit_code)
