"""Every setting, declared once for the command line and for recipes.

A recipe's values are read as text and go through the same parsers as flags, so YAML's own
guesses (`6e-4` as a string, `010` as 8) never apply.
"""

# `_setting` returns a dataclasses.field, which ruff cannot see.
# ruff: noqa: RUF009

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

Parser = Callable[[str], Any]


def _integer(minimum: int) -> Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d+(_\d+)*", text) or int(text) < minimum:
            raise ValueError(f"a whole number, {minimum} or more")
        return int(text)

    return parse


def _number(expected: str, accept: Callable[[float], bool]) -> Parser:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise ValueError(expected) from None
        if not (math.isfinite(value) and accept(value)):
            raise ValueError(expected)
        return value

    return parse


def _name(text: str) -> str:
    if not text:
        raise ValueError("a name or a path")
    return text


def _path(text: str) -> Path:
    return Path(_name(text)).expanduser()


def _devices(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.lower().split(",")]
    if not all(re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name) for name in names):
        raise ValueError("a list of devices, such as cuda:0,cuda:1 or cpu,cpu")
    return tuple("cuda:0" if name == "cuda" else name for name in names)


def _layers(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    ids = tuple(int(part) for part in parts if part.isdecimal())
    # Servers collect hidden states in layer order, whatever order a config lists.
    if len(ids) != len(parts) or list(ids) != sorted(set(ids)):
        raise ValueError("a rising list of layer ids, such as 1,9,17")
    return ids


def _choice(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "yes", "on")


def _trackers(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    return tuple(dict.fromkeys(map(_choice("tensorboard", "wandb"), names)))


def _setting(parse: Parser, metavar: str, text: str, default: Any) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": text})


def _above_zero(example: str) -> Parser:
    return _number(f"a number above 0, such as {example}", lambda x: x > 0)


_seconds = _number("a number of seconds, from 1 to 1000000", lambda x: 1 <= x <= 1e6)


@dataclass(frozen=True)
class Settings:
    """None stands for a default that depends on the target, the data or the devices.

    The first five have no default: each command requires those that it uses.
    """

    target: str = _setting(_name, "MODEL", "the frozen model: a Hugging Face name or a folder", "")
    data: Path = _setting(_path, "FILE", "JSONL, JSON or Parquet rows, or a folder of them", Path())
    output: Path = _setting(_path, "PATH", "the folder to write; for prepare, the file", Path())
    drafter: Path = _setting(_path, "DIR", "an exported drafter", Path())
    checkpoint: Path = _setting(_path, "DIR", "a checkpoint, or a run for its newest", Path())

    max_rows: int | None = _setting(
        _integer(1), "N", "read only the first N rows of the data", None
    )
    bad_rows: str = _setting(_choice("stop", "skip"), "HOW", "stop, or skip and count", "stop")
    thinking: bool | None = _setting(
        _switch, "BOOL", "the chat template's enable_thinking (default: its own)", None
    )
    max_new_tokens: int = _setting(_integer(1), "N", "longest response the target writes", 1024)
    prepare_batch_size: int = _setting(_integer(1), "N", "prompts a device answers at once", 32)
    token_cache: Path | None = _setting(
        _path, "DIR", "where tokenized data is kept (default: tokens/ in the output)", None
    )

    block_size: int = _setting(_integer(2), "N", "slots in a block: the anchor and its drafts", 16)
    drafter_layers: int = _setting(_integer(1), "N", "the drafter's depth", 5)
    drafter_mlp_width: int | None = _setting(
        _integer(1), "N", "the drafter's intermediate size (default: the target's)", None
    )
    target_layer_ids: tuple[int, ...] | None = _setting(
        _layers, "LIST", "target layers to tap, from 0 (default: spread evenly)", None
    )
    mask_token_id: int | None = _setting(
        _integer(0), "N", "the token in slots to draft (default: a spare or reserved one)", None
    )

    steps: int | None = _setting(_integer(1), "N", "optimizer steps (default: from epochs)", None)
    epochs: float = _setting(_above_zero("6"), "X", "passes over the data, without --steps", 6.0)
    seed: int = _setting(
        _integer(0), "N", "fixes the first weights, the batches and the anchors", 0
    )
    batch_tokens: int | None = _setting(
        _integer(2), "N", "tokens in a packed batch (default: 3072 on CUDA, 1024 on a CPU)", None
    )
    anchors: int | None = _setting(
        _integer(1), "N", "blocks in a batch (default: 512 on CUDA, 32 on a CPU)", None
    )
    batches_per_step: int = _setting(
        _integer(1), "N", "batches in an optimizer step, over all ranks and drafter threads", 4
    )
    lr: float = _setting(_above_zero("6e-4"), "X", "peak learning rate", 6e-4)
    warmup_ratio: float = _setting(
        _number("a number from 0 to 1, such as 0.04", lambda x: 0 <= x <= 1),
        "X",
        "share of the steps in which the rate rises",
        0.04,
    )
    loss_weights: str = _setting(_choice("decay", "dpace"), "HOW", "decay or dpace", "decay")
    loss_gamma: float | None = _setting(
        _above_zero("7"), "X", "the decay's length in slots (default: the paper's)", None
    )
    max_skipped_steps: int = _setting(
        _integer(1), "N", "non-finite steps in a row that stop the run", 10
    )

    checkpoint_every: int = _setting(_integer(1), "N", "steps between checkpoints", 500)
    keep_checkpoints: int = _setting(_integer(2), "N", "checkpoints to keep", 3)
    held_out_rows: int | None = _setting(
        _integer(0), "N", "rows kept from training (default: one in fifty, up to 64)", None
    )
    held_out_data: Path | None = _setting(_path, "FILE", "more rows to measure the run on", None)
    held_out_every: int = _setting(_integer(1), "N", "steps between held-out measurements", 500)
    trackers: tuple[str, ...] = _setting(_trackers, "LIST", "tensorboard, wandb or both", ())

    target_devices: tuple[str, ...] | None = _setting(
        _devices, "LIST", "one target thread for each entry (default: cuda:0, else cpu)", None
    )
    drafter_devices: tuple[str, ...] | None = _setting(
        _devices, "LIST", "one drafter thread for each entry (default: the first target's)", None
    )
    dtype: str | None = _setting(
        _choice("float32", "bfloat16"),
        "TYPE",
        "float32 or bfloat16 (default: bfloat16 on GPUs that have it)",
        None,
    )

    backend: str | None = _setting(
        _choice("nccl", "gloo"), "NAME", "nccl or gloo (default: nccl between cards)", None
    )
    shard_optimizer: bool = _setting(_switch, "BOOL", "split Adam's state between ranks", False)
    rank_timeout: float = _setting(
        _seconds, "SECONDS", "the longest that a rank may take to step, measure or save", 600.0
    )
    start_timeout: float = _setting(
        _seconds, "SECONDS", "the same, to load, answer, tokenize or compile", 7200.0
    )

    @property
    def skip_bad(self) -> bool:
        return self.bad_rows == "skip"


FIELDS = {spec.name: spec for spec in fields(Settings)}
LISTS = ("target_layer_ids", "target_devices", "drafter_devices", "trackers")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(name: str, text: str) -> Any:
    """Raises ValueError with what the setting must be."""
    try:
        return FIELDS[name].metadata["parse"](text.strip())
    except ValueError as error:
        raise ValueError(f"must be {error}, not {text!r}") from None
