"""Every setting, declared once for the command line and for recipes.

A recipe's values are read as text and go through the same parsers as flags, so YAML's own
guesses (`6e-4` as a string, `010` as 8) never apply.
"""

# `_setting` returns a dataclasses.field, which ruff cannot see.
# ruff: noqa: RUF009

import math
import re
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

Parser = Callable[[str], Any]


def _whole(minimum: int) -> Parser:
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
    names = [name.strip() for name in text.split(",")]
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


def _dtype(text: str) -> str:
    if text not in ("float32", "bfloat16"):
        raise ValueError("float32 or bfloat16")
    return text


def _setting(parse: Parser, metavar: str, text: str, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": text})


@dataclass(frozen=True)
class Settings:
    """None stands for a default that depends on the target, the data or the devices."""

    target: str = _setting(_name, "MODEL", "the frozen model: a Hugging Face name or a folder")
    data: Path = _setting(_path, "FILE", "JSONL rows of messages, prompts or text")
    output: Path = _setting(_path, "PATH", "the run's folder; for prepare, the JSONL file to write")
    steps: int | None = _setting(
        _whole(1), "N", "optimizer steps (default: about six passes over the data)", None
    )
    seed: int = _setting(_whole(0), "N", "fixes the first weights, the batches and the anchors", 0)
    block_size: int = _setting(_whole(2), "N", "slots in a block: the anchor and its drafts", 16)
    drafter_layers: int = _setting(_whole(1), "N", "the drafter's depth", 5)
    target_layer_ids: tuple[int, ...] | None = _setting(
        _layers, "LIST", "target layers to tap, from 0 (default: spread evenly)", None
    )
    mask_token_id: int | None = _setting(
        _whole(0), "N", "the token in slots to draft (default: a spare or reserved one)", None
    )
    batch_tokens: int | None = _setting(
        _whole(2), "N", "tokens in a packed batch (default: 3072 on CUDA, 1024 on a CPU)", None
    )
    anchors: int | None = _setting(
        _whole(1), "N", "blocks in a batch (default: 512 on CUDA, 32 on a CPU)", None
    )
    batches_per_step: int = _setting(
        _whole(1), "N", "batches in an optimizer step, over all drafter threads", 4
    )
    lr: float = _setting(
        _number("a number above 0, such as 6e-4", lambda x: x > 0), "X", "peak learning rate", 6e-4
    )
    warmup_ratio: float = _setting(
        _number("a number from 0 to 1, such as 0.04", lambda x: 0 <= x <= 1),
        "X",
        "share of the steps in which the rate rises",
        0.04,
    )
    checkpoint_every: int = _setting(_whole(1), "N", "steps between checkpoints", 500)
    target_devices: tuple[str, ...] | None = _setting(
        _devices, "LIST", "one target thread for each entry (default: cuda:0, else cpu)", None
    )
    drafter_devices: tuple[str, ...] | None = _setting(
        _devices, "LIST", "one drafter thread for each entry (default: the first target's)", None
    )
    dtype: str | None = _setting(
        _dtype, "TYPE", "float32 or bfloat16 (default: bfloat16 on GPUs that have it)", None
    )
    max_rows: int | None = _setting(_whole(1), "N", "read only the first N rows of the data", None)
    max_new_tokens: int = _setting(_whole(1), "N", "longest response the target writes", 1024)
    prepare_batch_size: int = _setting(_whole(1), "N", "prompts the target answers at once", 32)


FIELDS = {spec.name: spec for spec in fields(Settings)}
LISTS = ("target_layer_ids", "target_devices", "drafter_devices")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(name: str, text: str) -> Any:
    """Raises ValueError with what the setting must be."""
    try:
        return FIELDS[name].metadata["parse"](text.strip())
    except ValueError as error:
        raise ValueError(f"must be {error}, not {text!r}") from None
