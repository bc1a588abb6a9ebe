"""Arguments, the check for missing packages, and exit codes. Imports no torch."""

import argparse
import importlib.util
import shlex
import sys
from collections.abc import Sequence
from dataclasses import MISSING
from pathlib import Path

from trainer import log, settings
from trainer.errors import InputError, TrainerError
from trainer.settings import FIELDS, Settings
from trainer.signals import Stopped

# Module name -> what to ask pip for.
_PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "safetensors": "safetensors",
    "yaml": "pyyaml",
}
_COMMANDS = {
    "train": ("Train a drafter, resuming from the output folder's checkpoint.", tuple(FIELDS)),
    "prepare": (
        "Have the target write the responses to train on.",
        (
            *("target", "data", "output", "target_devices", "dtype"),
            *("max_rows", "max_new_tokens", "prepare_batch_size"),
        ),
    ),
}


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _require_packages()
        _run(arguments.command, _settings(arguments))
    except Stopped as stop:
        log.notice(f"{stop}; the same command resumes")
        return stop.exit_code
    except TrainerError as error:
        log.notice(f"error: {error}")
        return error.exit_code
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m trainer", description="Train DFlash drafters for speculative decoding."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, (summary, names) in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        sub = commands.add_parser(command, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--config", metavar="FILE", help="a YAML recipe; flags override it")
        for name in names:
            spec = FIELDS[name]
            default = "" if spec.default in (MISSING, None) else f" (default: {spec.default})"
            sub.add_argument(
                settings.flag(name),
                metavar=spec.metadata["metavar"],
                help=spec.metadata["help"] + default,
            )
    return parser


def _require_packages() -> None:
    missing = [name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)]
    if missing:
        raise InputError(
            f"the trainer needs {', '.join(missing)}, which {sys.executable} does not have",
            "install with: " + shlex.join([sys.executable, "-m", "pip", "install", *missing]),
        )


def _settings(arguments: argparse.Namespace) -> Settings:
    from trainer.recipe import read_recipe

    values = read_recipe(Path(arguments.config).expanduser()) if arguments.config else {}
    for name, spec in FIELDS.items():
        flag = settings.flag(name)
        if (text := getattr(arguments, name, None)) is not None:
            try:
                values[name] = settings.parse(name, text)
            except ValueError as error:
                raise InputError(
                    f"{flag} {error}", f"see python -m trainer {arguments.command} --help"
                ) from None
        elif name not in values and spec.default is MISSING:
            raise InputError(f"no {name} is set", f"pass {flag}, or put `{name}:` in the recipe")
    return Settings(**values)


def _run(command: str, chosen: Settings) -> None:
    from trainer.rows import read_rows

    # Read first: a bad row is reported before the seconds that torch takes to import.
    rows = read_rows(chosen.data, chosen.max_rows)
    if command == "train":
        from trainer.train import train

        train(chosen, rows)
    else:
        from trainer.prepare import prepare

        prepare(chosen, rows)
