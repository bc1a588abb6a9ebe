"""`dflashctl launch`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import (
    EnvOption,
    JobOption,
    NeedGpusOption,
    NoSmokeOption,
    NowOption,
    complete_tag,
    flag,
    job_arguments,
    option,
    tag_option,
)

if TYPE_CHECKING:
    from dflashctl.operations.deploy import Deployed

_TIMED_OUT = 4


def launch(
    cli: Invocation,
    args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGS]", help="Arguments for `command` in hosts.yaml."),
    ] = None,
    tag: Annotated[
        str | None, tag_option("Names the run's folder and log. Default: the latest run's tag.")
    ] = None,
    deploy: Annotated[bool, flag("--deploy", "Deploy the project first.")] = False,
    from_run: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="RUN",
            help="Repeat a past run, by number or tag. With --deploy, on the new code.",
            autocompletion=complete_tag,
        ),
    ] = None,
    same_args: Annotated[
        bool, flag("--same-args", "Reuse the tag's last arguments, with the current release.")
    ] = False,
    job: JobOption = None,
    env: EnvOption = None,
    after: Annotated[bool, flag("--after", "Queue the run until the current one ends.")] = False,
    wait: Annotated[bool, flag("--wait", "Wait until the job makes progress or ends.")] = False,
    timeout: Annotated[str | None, option("TIME", "With --wait, exit 4 after this long.")] = None,
    fresh: Annotated[bool, flag("--fresh", "Move the tag's earlier outputs to saved/.")] = False,
    now: NowOption = False,
    keep_cache: Annotated[bool, flag("--keep-cache", "Do not clear any cache.")] = False,
    gpus: Annotated[str | None, option("LIST", "The GPUs that the job sees, such as 2,3.")] = None,
    need_gpus: NeedGpusOption = None,
    no_smoke: NoSmokeOption = False,
    session: Annotated[
        str | None, option("NAME", "Use this tmux session, to run beside another job.")
    ] = None,
    force: Annotated[
        bool, flag("--force", "Replace what runs in the session, or another's tag, without asking.")
    ] = False,
) -> None:
    """Stop the old run, clear the compile cache, start the job in tmux, and confirm it started."""
    from dflashctl.project.cache import remember_tags
    from dflashctl.views import console, prompts
    from dflashctl.views.status import details
    from dflashctl.views.watch import StatusLine

    cli.after_ctrl_c = (
        "a launch that has begun to stop the old run continues: see `dflashctl status`"
    )
    args = job_arguments(args)
    with StatusLine() as status_line:
        result = cli.client.launch(
            tag,
            args,
            deploy=deploy,
            from_run=from_run,
            same_args=same_args,
            job=job,
            env=env or (),
            after=after,
            wait=wait,
            timeout=timeout,
            fresh=fresh,
            now=now,
            keep_cache=keep_cache,
            gpus=gpus,
            need_gpus=need_gpus,
            smoke=not no_smoke,
            session=session,
            force=force,
            confirm=prompts.confirm_launch,
            on_deploy=show_deploy,
            on_status=status_line.update,
        )
    remember_tags(cli.client.config.root, [result["status"]["tag"]])
    console.show_tail(result["tail"])
    added = {"tail": result["tail"], "timed_out": result["timed_out"]}
    cli.show(result["status"], details, lambda status: {**status, **added})
    if result["timed_out"]:
        console.notice(f"--timeout {timeout} has passed before the first step; the run goes on")
        raise typer.Exit(_TIMED_OUT)
    raise typer.Exit(int(result["failed"]))


def show_deploy(result: "Deployed") -> None:
    from dflashctl.views import console
    from dflashctl.views.deploy import deployed, show_faults

    show_faults(result["warnings"])
    console.show(deployed(result), console.err)
