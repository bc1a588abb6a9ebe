"""`dflashctl sweep`."""

from typing import Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import (
    EnvOption,
    JobOption,
    NeedGpusOption,
    NoSmokeOption,
    flag,
    job_arguments,
    option,
    tag_option,
)


def sweep(
    cli: Invocation,
    tag: Annotated[str, tag_option("Names the sweep. Each trial's tag adds its values.")],
    params: Annotated[
        list[str], option("NAME=A,B", "A name and its values. Repeat it for a grid.", "--param")
    ],
    args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGS]", help="The job's arguments, with {NAME} for a value."),
    ] = None,
    deploy: Annotated[bool, flag("--deploy", "Deploy the project first.")] = False,
    job: JobOption = None,
    env: EnvOption = None,
    need_gpus: NeedGpusOption = None,
    gpus: Annotated[str | None, option("LIST", "Run one at a time on these GPUs.")] = None,
    session: Annotated[str | None, option("NAME", "Run one at a time in this session.")] = None,
    fresh: Annotated[bool, flag("--fresh", "Move the tags' earlier outputs to saved/.")] = False,
    keep_cache: Annotated[bool, flag("--keep-cache", "Do not clear any cache.")] = False,
    no_smoke: NoSmokeOption = False,
    force: Annotated[bool, flag("--force", "Use another person's tags without asking.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "List the trials, without connecting.")] = False,
) -> None:
    """Queue one run for each combination of values, all on one release."""
    from dflashctl.cli.launch import show_deploy
    from dflashctl.operations.sweep import parse_params
    from dflashctl.project.cache import remember_tags
    from dflashctl.views import prompts
    from dflashctl.views.sweep import swept

    cli.after_ctrl_c = "a sweep is queued whole or not at all: see `dflashctl runs`"
    result = cli.client.sweep(
        tag,
        parse_params(params),
        job_arguments(args),
        deploy=deploy,
        job=job,
        env=env or (),
        need_gpus=need_gpus,
        gpus=gpus,
        session=session,
        fresh=fresh,
        keep_cache=keep_cache,
        smoke=not no_smoke,
        force=force,
        dry_run=dry_run,
        confirm=prompts.confirm_launch,
        on_deploy=show_deploy,
    )
    if not dry_run:
        remember_tags(cli.client.config.root, [tag])
    cli.show(result, swept)
