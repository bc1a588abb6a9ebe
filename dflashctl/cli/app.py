"""The typer app. A command's module is loaded only if that command runs."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated

import typer

from dflashctl import __version__
from dflashctl.cli import COMMANDS
from dflashctl.cli.options import VerboseOption


def build_app(only: Iterable[str] = ()) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they would print local variables, secrets among them
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for heading, commands in COMMANDS.items():
        for name in commands.keys() & only if only else commands:
            module = importlib.import_module(f"{__package__}.{commands[name]}")
            command = getattr(module, "exec_" if name == "exec" else name)
            app.command(name, rich_help_panel=heading)(_with_verbose(command))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dflashctl {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    verbose: VerboseOption = False,
) -> None:
    """Deploy, launch and watch training jobs on GPU hosts and in Proxmox containers."""
    _trace(verbose)


def _with_verbose(command: Callable[..., None]) -> Callable[..., None]:
    """Every command takes -v, and none needs to know."""

    @wraps(command)
    def run(verbose: bool, **arguments: object) -> None:
        _trace(verbose)
        command(**arguments)

    signature = inspect.signature(command)
    extra = inspect.Parameter(
        "verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=VerboseOption
    )
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, "verbose": VerboseOption}
    return run


def _trace(verbose: bool) -> None:
    if verbose:
        from dflashctl.views.trace import show_remote_commands

        show_remote_commands()
