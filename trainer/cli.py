"""Arguments, the check for missing packages, and exit codes. Imports no torch."""

import argparse
import importlib.util
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from trainer.config import settings
from trainer.config.rank_env import RankEnv
from trainer.config.settings import FIELDS, SMOKE_ROWS, Settings
from trainer.data.dataset import Data, read_data
from trainer.utils import log
from trainer.utils.errors import InputError, TrainerError, missing_packages
from trainer.utils.signals import Stopped

# Module name -> what to ask pip for.
_PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "safetensors": "safetensors",
    "numpy": "numpy",
    "yaml": "pyyaml",
}


class Report(Protocol):
    """A dataclass whose fields are the keys of `--json`."""

    def summary(self) -> str: ...


@dataclass(frozen=True)
class Command:
    summary: str
    run: Callable[[Settings], Report | None]
    required: tuple[str, ...]
    optional: tuple[str, ...]
    takes_recipe: bool = True
    reports: bool = False
    smoke: Callable[[Settings], None] | None = None
    """What `--smoke` runs in place of `run`. It is no setting, so a recipe cannot turn it on."""


# Each command reads its data before it imports transformers, so a bad row is reported quickly.


def _data(chosen: Settings) -> Data:
    return read_data(chosen.data, chosen.max_rows, skip_bad=chosen.skip_bad)


def _prepare(chosen: Settings) -> None:
    data = _data(chosen)
    from trainer.commands.prepare import prepare

    prepare(chosen, data)


def _train(chosen: Settings) -> None:
    rank_env = RankEnv.of_environment()
    from trainer.distributed.collectives import joined

    # Ranks join first, so that one which cannot read its data ends the others at once.
    with joined(rank_env, chosen) as ranks:
        data, more = _data(chosen), chosen.held_out_data
        held_out = read_data(more, skip_bad=chosen.skip_bad) if more else None
        from trainer.commands.train import train

        train(chosen, data, held_out, ranks)


def _smoke(chosen: Settings) -> None:
    from trainer.distributed.collectives import joined

    with joined(RankEnv.of_environment(), chosen) as ranks:
        limit = min(chosen.max_rows or SMOKE_ROWS, SMOKE_ROWS)
        data, more = _data(replace(chosen, max_rows=limit)), chosen.held_out_data
        held_out = read_data(more, SMOKE_ROWS, skip_bad=chosen.skip_bad) if more else None
        from trainer.training.smoke import smoke_test

        smoke_test(chosen, data, held_out, ranks)


def _export(chosen: Settings) -> None:
    from trainer.commands.export import export_checkpoint

    export_checkpoint(chosen)


def _eval(chosen: Settings) -> Report:
    data = _data(chosen)
    from trainer.commands.evaluate import evaluate

    return evaluate(chosen, data)


def _bench(chosen: Settings) -> Report:
    from trainer.commands.bench import bench

    return bench(chosen)


_READING = ("max_rows", "bad_rows", "thinking", "max_new_tokens", "temperature", "seed")
_ENDPOINT = tuple(name for name in FIELDS if name.startswith("endpoint"))
COMMANDS = {
    "prepare": Command(
        "Generate the target's responses to prompts, as training data. A rerun continues the file.",
        _prepare,
        ("target", "data", "output"),
        (*_READING, "prepare_batch_size", "target_devices", "dtype", *_ENDPOINT),
    ),
    "train": Command(
        "Train a drafter and export it to drafter/ in the output folder. A rerun resumes.",
        _train,
        ("target", "data", "output"),
        tuple(n for n in list(FIELDS)[list(FIELDS).index("max_rows") :] if n not in _ENDPOINT),
        smoke=_smoke,
    ),
    "export": Command(
        "Convert a checkpoint to a drafter that vLLM, SGLang and llama.cpp can load.",
        _export,
        ("checkpoint", "output"),
        (),
        # A recipe's `output` is the run's folder.
        takes_recipe=False,
    ),
    "eval": Command(
        "Decode prompts with and without a drafter, and report acceptance length and speedup.",
        _eval,
        ("target", "drafter", "data"),
        (*_READING, "target_devices", "dtype"),
        reports=True,
    ),
    "bench": Command(
        "Measure the time and memory of a training step, on random tokens.",
        _bench,
        ("target",),
        (
            *("block_size", "drafter_layers", "drafter_mlp_width", "target_layer_ids"),
            *("mask_token_id", "batch_tokens", "anchors", "batches_per_step", "loss_weights"),
            *("target_devices", "drafter_devices", "dtype", "fast", "cuda_graphs"),
            *("method", "sliding_window", "init_from", "optimizer"),
        ),
        reports=True,
    ),
}


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    command = COMMANDS[arguments.command]
    smoke = command.smoke if command.smoke and arguments.smoke else None
    try:
        _require_packages()
        report: Any = (smoke or command.run)(_settings(command, arguments))
    except Stopped as stop:
        log.notice(str(stop) if smoke else f"{stop}; the same command resumes")
        return stop.exit_code
    except TrainerError as error:
        log.failure(f"error: {error}")
        return error.exit_code
    if report is not None:
        print(json.dumps(asdict(report)) if arguments.json else report.summary())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m trainer",
        description="Train a DFlash drafter: a small model that proposes several tokens at once "
        "for a large model, the target, to verify. That is speculative decoding.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for verb, command in COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        sub = commands.add_parser(
            verb, help=command.summary, description=command.summary, allow_abbrev=False
        )
        if command.takes_recipe:
            sub.add_argument(
                "--config", metavar="FILE", help="A YAML recipe of settings. Flags override it."
            )
        if command.reports:
            sub.add_argument("--json", action="store_true", help="Print the result as JSON.")
        if command.smoke:
            sub.add_argument(
                "--smoke",
                action="store_true",
                help="Only try the threads, the compiled code and the first rows of the data, for "
                "a few steps on a small random target. It needs no GPU, and writes nothing.",
            )
        for name in (*command.required, *command.optional):
            about = FIELDS[name].metadata
            text = ("Required. " if name in command.required else "") + about["help"]
            sub.add_argument(settings.flag(name), metavar=about["metavar"], help=text)
    return parser


def _require_packages() -> None:
    missing = [name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)]
    if missing:
        raise missing_packages("the trainer", missing)


def _settings(command: Command, arguments: argparse.Namespace) -> Settings:
    from trainer.config.recipe import read_recipe

    recipe = getattr(arguments, "config", None)
    values = read_recipe(Path(recipe).expanduser()) if recipe else {}
    # One recipe serves all commands, and its `output` is normally the run's folder.
    if arguments.command == "prepare" and not _names_a_file(values.get("output", Path())):
        values.pop("output", None)
    for name in (*command.required, *command.optional):
        flag = settings.flag(name)
        if (text := getattr(arguments, name)) is not None:
            try:
                values[name] = settings.parse(name, text)
            except ValueError as error:
                raise InputError(
                    f"{flag} {error}", f"see python -m trainer {arguments.command} --help"
                ) from None
        elif name in command.required and name not in values:
            advice = f"pass {flag}"
            if (arguments.command, name) == ("prepare", "output"):
                advice += " FILE.jsonl; a recipe's `output` is the folder that train writes"
            elif command.takes_recipe:
                advice += f", or put `{name}:` in the recipe"
            raise InputError(f"no {name} is set", advice)
    if arguments.command == "train" and arguments.epochs and not arguments.steps:
        values.pop("steps", None)
    if values.get("init_from"):
        # 0 stands for that drafter's own value, which is read later.
        values = {"block_size": 0, "drafter_layers": 0} | values
    return Settings(**values)


def _names_a_file(path: Path) -> bool:
    return path.is_file() or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
