"""Build the typer app, and give each command the options that all commands share."""

import importlib
import inspect
from collections.abc import Callable, Container
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from dflashctl import __version__
from dflashctl.cli import COMMANDS
from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption, VerboseOption

# Each is added to a command unless it declares a parameter of that name itself.
_SHARED = {
    "host": (HostOption, None),
    "config": (ConfigOption, None),
    "as_json": (JsonOption, False),
    "verbose": (VerboseOption, False),
}
_NO_JSON = ("exec", "shell", "attach")  # their output is that of another program


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> Any:
        return _without_types(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> Any:
        return _without_types(super().get_params(ctx))


def _without_types(parameters: list[Any]) -> list[Any]:
    """Keep typer's help from showing `<bool>` beside a flag, or `<list[str]>` by an argument."""
    for one in parameters:
        if one.param_type_name == "argument" or one.is_flag:
            one.display_type_rich = lambda ctx: None
    return parameters


def build_app(only: Container[str] = ()) -> typer.Typer:
    """With `only`, just those commands are loaded."""
    app = typer.Typer(
        cls=_Group,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they would print local variables, secrets among them
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for heading, names in COMMANDS.items():
        for name in (name for name in names if not only or name in only):
            command = getattr(importlib.import_module(f"{__package__}.{name}"), name)
            app.command(name, cls=_Command, rich_help_panel=heading)(_with_shared_options(command))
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


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, its Invocation, with the options that make one."""
    _, *own = inspect.signature(command).parameters.values()
    taken = {one.name for one in own} | ({"as_json"} if command.__name__ in _NO_JSON else set())
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in _SHARED.items()
        if name not in taken
    ]

    def run(**arguments: Any) -> None:
        options = {one.name: arguments.pop(one.name) for one in shared}
        _trace(options.pop("verbose"))
        Invocation(**options).run(lambda cli: command(cli, **arguments))

    run.__doc__ = command.__doc__
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in (*own, *shared)}
    return run


def _trace(verbose: bool) -> None:
    if verbose:
        from dflashctl.views.console import show_remote_commands

        show_remote_commands()
