"""The command line: arguments in, exit codes out.

Each command imports what it needs when it runs, which keeps `--help` quick.
"""

import io
import sys
from typing import Annotated

import typer

from dflashctl import __version__
from dflashctl.cli import deploy, diagnose, gpus, launch, pictures, status, watch

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    deploy.deploy,
    launch.launch,
    watch.watch,
    gpus.gpus,
    status.status,
    status.stop,
    deploy.check,
    diagnose.diagnose,
    diagnose.stacks,
    pictures.top,
    pictures.plot,
    status.runs,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dflashctl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Deploy, launch and watch training jobs on GPU hosts and in Proxmox containers."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="dflashctl")
