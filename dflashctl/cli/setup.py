"""`dflashctl setup`."""

from pathlib import Path
from typing import Annotated

import typer

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import flag, option

_AFTER_CTRL_C = "an install that has begun finishes on the host: run setup again to continue"
_FROM = (
    "A requirements file, uv.lock, environment.yml or pyproject.toml. Repeatable. "
    "Default: the project's own."
)
_GROUP = "Also install this dependency group of pyproject.toml. Repeatable."
_EXTRA = "Also install this extra of pyproject.toml. Repeatable."


def setup(
    cli: Invocation,
    files: Annotated[list[Path] | None, option("FILE", _FROM, "--from")] = None,
    extras: Annotated[list[str] | None, option("NAME", _EXTRA, "--extra")] = None,
    groups: Annotated[list[str] | None, option("NAME", _GROUP, "--group")] = None,
    no_environment: Annotated[bool, flag("--no-environment", "Install only apt packages.")] = False,
    yes: Annotated[bool, flag("--yes", "Carry out the plan without asking.", "-y")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Show the plan, and change nothing.")] = False,
) -> None:
    """Install what a Debian or Ubuntu host lacks: Python, tmux, a compiler and the requirements.

    It shows its plan and asks first. It never changes a Proxmox node or a GPU driver.

    The requirements go into the environment of `python` in hosts.yaml, which is created if needed.

    A uv.lock is installed by uv, an environment.yml by micromamba or conda, and the rest by pip.
    """
    from dflashctl.views import console, prompts
    from dflashctl.views.setup import setup_plan, setup_result

    cli.after_ctrl_c = _AFTER_CTRL_C
    client, labels = cli.client, cli.labels
    if no_environment and (files or extras or groups):
        raise UsageError(
            "--no-environment installs no requirements", "drop --from, --extra and --group"
        )
    plans = client.everywhere(
        lambda one: one.plan_setup(
            files or (),
            extras=_names(extras),
            groups=_names(groups),
            environment=not no_environment,
        )
    )
    for name, plan in plans.items():
        label = console.plain(labels[name], "bold")
        console.show(label + setup_plan(plan), console.err if cli.as_json else console.out)
    wanted = any(plan["steps"] for plan in plans.values()) and not dry_run
    agreed = wanted and (yes or (console.can_prompt() and prompts.agree("Go ahead?")))
    if agreed:
        results = client.everywhere(
            lambda one: one.apply_setup(
                plans[one.name], lambda line: console.notice(labels[one.name] + line)
            )
        )
        for name, result in results.items() if not cli.as_json else ():
            console.show(console.plain(labels[name], "bold") + setup_result(result))
    if cli.as_json:
        members = [{"host": name, **plan, "applied": agreed} for name, plan in plans.items()]
        of_a_group = {"host": client.name, "applied": agreed, "members": members}
        console.show_json(of_a_group if client.is_group else members[0])
    if wanted and not agreed:
        console.notice("nothing was changed: --yes carries out this plan")
        raise typer.Exit(CheckFailed.exit_code)


def _names(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",")]
