"""Write the files that are made from the code: run `python docs/generate.py` after a change."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

from dflashctl.agent.logs import failures
from dflashctl.agent.logs.catalog import markers
from dflashctl.agent.logs.failures import Failure
from dflashctl.api import Client, connect
from dflashctl.cli.app import build_app
from dflashctl.config.schema import SCHEMA_FILE, descriptions, schema_text
from trainer.cli import COMMANDS
from trainer.config.settings import FIELDS

DOCS = Path(__file__).parent
_TRAINER = "trainer/settings.md"
_RESTARTS = {"freed": "once freed", "progress": "after progress"}
_GENERATED = re.compile(r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)")


def generated_files() -> dict[Path, str]:
    """Return what each file should hold. In a page, only the marked parts are generated."""
    parts = {"commands": _commands(), "python": _python(), "settings": _settings()}
    parts |= {"log": _failures(failures.IN_THE_LOG), "host": _failures(failures.ON_THE_HOST)}
    parts["signatures"] = _signatures()
    parts["broad"] = _any_of({f"`{one.id}`": one.broad for one in failures.IN_THE_LOG if one.broad})
    parts |= _trainer_settings()
    files = {SCHEMA_FILE: schema_text()}
    for page in (DOCS / name for name in ("reference.md", "hosts.md", "failures.md", _TRAINER)):
        text = page.read_text("utf-8")
        files[page] = _GENERATED.sub(lambda found: found[1] + parts[found[2]] + found[3], text)
    return files


def _table(heading: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [heading, " | ".join("---" for _ in heading.split("|")), *map(" | ".join, rows)]
    return "".join(f"| {line} |\n" for line in lines)


def _settings() -> str:
    rows = ((f"`{key}`", *text.split(" Default: ")) for key, text in descriptions(True).items())
    return _table("key | meaning | default", rows)


def _trainer_settings() -> dict[str, str]:
    """Return one table for each `from_KEY` part of the page. It runs up to the next such key."""
    firsts = re.findall(r"generated: from_(\w+)", (DOCS / _TRAINER).read_text("utf-8"))
    tables: list[list[tuple[str, str, str]]] = []
    for name, field in FIELDS.items():
        tables += [[]] if name in firsts else []
        meaning, _, default = field.metadata["help"].partition(" Default: ")
        needing = ", ".join(f"`{verb}`" for verb, one in COMMANDS.items() if name in one.required)
        tables[-1].append((f"`{name}`", meaning, f"required by {needing}." if needing else default))
    made = (_table("key | meaning | default", rows) for rows in tables)
    return {f"from_{first}": table for first, table in zip(firsts, made, strict=True)}


def _failures(table: Iterable[Failure]) -> str:
    def row(one: Failure) -> tuple[str, ...]:
        if one.role == "warning":
            return f"`{one.id}` (warning)", one.meaning, one.advice, ""
        return f"`{one.id}`", one.meaning, one.advice, _RESTARTS.get(one.restart, one.restart)

    return _table("id | meaning | next step | restarted", map(row, table))


def _signatures() -> str:
    texts = {f"`{one.id}`": one.signatures for one in failures.IN_THE_LOG if one.signatures}
    return _any_of(
        texts
        | {
            "Reports another process's death, so shown only if nothing else is": (
                markers.SECONDARY_ERRORS
            ),
            "Makes the error that follows it harmless": markers.HARMLESS_IF_BEFORE,
            "Makes the error just before it harmless": markers.HARMLESS_IF_AFTER,
            "Makes a logged complaint harmless": markers.HARMLESS_COMPLAINTS,
            "Says that the training is over": markers.TRAINING_ENDED,
            "Is harmless in a thread once the training is over": markers.SHUTDOWN_ERRORS,
        }
    )


def _any_of(texts: dict[str, tuple[str, ...]]) -> str:
    quoted = ((f"`` {t} ``" if "`" in t else f"`{t}`" for t in one) for one in texts.values())
    return _table("id or effect | any of", zip(texts, map(", ".join, quoted), strict=True))


def _commands() -> str:
    group: Any = typer.main.get_command(build_app())
    shared = [p for p in group.commands["status"].params if p.name not in ("tag", "run")]
    parts = [_table("option | meaning", map(_row, shared))]
    for name, command in group.commands.items():
        own = [row for row in map(_row, command.params) if row not in map(_row, shared)]
        lacking = {one.opts[0] for one in shared} - {one.opts[0] for one in command.params}
        notes = "".join(f" It has no `{flag}`." for flag in sorted(lacking))
        parts += [f"## {name}\n", f"{inspect.cleandoc(command.help)}{notes}\n"]
        parts.append(_table("argument | meaning", own))
    return "\n".join(parts)


def _python() -> str:
    methods = [m for name, m in vars(Client).items() if name[0] != "_" and inspect.isfunction(m)]
    signatures = "\n".join(_signature(one) for one in (connect, *methods) if one.__doc__)
    return f"```python\n{signatures}```\n"


def _row(parameter: Any) -> tuple[str, str]:
    words = parameter.metavar
    if parameter.param_type_name == "option":
        value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
        words = ", ".join(parameter.opts) + value
    default = getattr(parameter.default, "value", parameter.default)
    meaning = re.sub(r"[|<]", r"\\\g<0>", parameter.help)
    return f"`{words}`", f"{meaning} Default: {default}." if default else meaning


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
    for path, content in generated_files().items():
        path.write_bytes(content.encode())
