"""docs/reference.md: `python -m dflashctl.cli.reference >docs/reference.md`."""

import inspect
import re
from typing import Any

import typer

from dflashctl.api import Client, connect
from dflashctl.cli import COMMANDS
from dflashctl.cli.app import build_app

_HEAD = """\
# Reference

Every command's flags, and the signatures of the [Python API](api.md). [Commands](commands.md)
explains what they do. This page is made by
`python -m dflashctl.cli.reference >docs/reference.md`.
"""


def page() -> str:
    group: Any = typer.main.get_command(build_app())
    shared = [p for p in group.commands["status"].params if p.name != "tag"]
    parts = [_HEAD, "Commands take these after their name, unless they say otherwise:\n"]
    parts.append(_table(shared))
    for name in (name for commands in COMMANDS.values() for name in commands):
        command = group.commands[name]
        own = [p for p in command.params if _row(p) not in map(_row, shared)]
        lacking = {one.opts[0] for one in shared} - {one.opts[0] for one in command.params}
        notes = "".join(f" It has no `{flag}`." for flag in sorted(lacking))
        parts += [f"## {name}\n", f"{inspect.cleandoc(command.help)}{notes}\n", _table(own)]
    methods = [m for name, m in vars(Client).items() if name[0] != "_" and inspect.isfunction(m)]
    signatures = "\n".join(_signature(one) for one in (connect, *methods) if one.__doc__)
    parts += ["## Python\n", f"```python\n{signatures}```\n"]
    return "\n".join(filter(None, parts))


def _table(parameters: list[Any]) -> str:
    rows = "".join(map(_row, parameters))
    return rows and f"| | meaning |\n| --- | --- |\n{rows}"


def _row(parameter: Any) -> str:
    words = parameter.metavar
    if parameter.param_type_name == "option":
        value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
        words = ", ".join(parameter.opts) + value
    default = getattr(parameter.default, "value", parameter.default)
    meaning = re.sub(r"[|<]", r"\\\g<0>", parameter.help)
    return f"| `{words}` | {meaning}{f' Else {default}.' if default else ''} |\n"


def _signature(function: Any) -> str:
    parameters = [
        one.replace(
            annotation=one.empty, default=... if inspect.isfunction(one.default) else one.default
        )
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    owner = "" if function is connect else "client."
    call = f"{owner}{function.__name__}{inspect.Signature(parameters)}".replace("Ellipsis", "...")
    return f"# {function.__doc__}\n{call}\n"


if __name__ == "__main__":
    print(page(), end="")
