"""Every setting, declared once for `--help`, for recipes and for docs/trainer/settings.md.

A recipe's values are read as text and go through the same parsers as flags, so YAML's own
guesses (`6e-4` as a string, `010` as 8) never apply.
"""

# `_setting` returns a dataclasses.field, which ruff cannot see.
# ruff: noqa: RUF009

import ast
import inspect
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any

from trainer.utils.errors import InputError, one_line

Parser = Callable[[str], Any]

# `train --smoke` reads at most this many rows of the data.
SMOKE_ROWS = 256


def _integer(minimum: int, maximum: float = math.inf) -> Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d+(_\d+)*", text) or int(text) < minimum:
            raise ValueError(f"a whole number, {minimum} or more")
        if int(text) > maximum:
            raise ValueError(f"at most {maximum}")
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


def _endpoint(text: str) -> str:
    """The base URL of an API. A bare address gets /v1, where servers have it."""
    url = re.fullmatch(r"(https?://(?:[\w.-]+|\[[\da-f:]+\])(?::(\d+))?)(/[^\s?#@]*)?", text, re.I)
    if not url or int(url[2] or 0) > 65535:
        # Not a ValueError, whose message would repeat the text and any secret in it.
        raise InputError(
            "the endpoint must be an http or https URL without a user, a password or a query",
            "give one such as http://gpu.example.com:8000/v1, and put a key in OPENAI_API_KEY",
        )
    return url[1] + ((url[3] or "").rstrip("/").removesuffix("/chat/completions") or "/v1")


def _devices(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.lower().split(",")]
    if not all(re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name) for name in names):
        raise ValueError("a list of devices, such as cuda:0,cuda:1 or cpu,cpu")
    return tuple("cuda:0" if name == "cuda" else name for name in names)


def _device_groups(text: str) -> tuple[str, ...]:
    expected = "a list of devices, such as cuda:0,cuda:1 or cpu,cpu, in which cuda:0+cuda:1 shares "
    expected += "one copy between GPUs"
    try:
        groups = [_devices(entry.replace("+", ",")) for entry in text.split(",")]
    except ValueError:
        raise ValueError(expected) from None
    if any(0 < group.count("cpu") < len(group) for group in groups):
        raise ValueError(expected)
    return tuple(map("+".join, groups))


def _layers(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    ids = tuple(int(part) for part in parts if part.isdecimal())
    # Servers collect hidden states in layer order, whatever order a config lists.
    if len(ids) != len(parts) or list(ids) != sorted(set(ids)):
        raise ValueError("an increasing list of layer ids, such as 1,9,17")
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


def _above_zero(example: str) -> Parser:
    return _number(f"a number above 0, such as {example}", lambda x: x > 0)


_fraction = _number("a number from 0 to 1, such as 0.04", lambda x: 0 <= x <= 1)
_seconds = _number("a number of seconds, from 1 to 1000000", lambda x: 1 <= x <= 1e6)


def _setting(parse: Parser, metavar: str, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar})


@dataclass(frozen=True)
class Settings:
    """Each field is a flag and a recipe key, and its docstring is its help.

    None stands for a default that depends on the target, the data or the devices. The docstring
    then ends with "Default: ...". A command requires those of the first five fields that it uses.
    """

    target: str = _setting(_name, "MODEL", "")
    """The frozen model to draft for: a Hugging Face name or a folder."""
    data: Path = _setting(_path, "FILE", Path())
    """A JSONL, JSON or Parquet file of conversations or texts, a folder of such files, or a Hugging
    Face data set as NAME:CONFIG:SPLIT, such as `openai/gsm8k:main:train`."""
    output: Path = _setting(_path, "PATH", Path())
    """The folder to write to. For `prepare` it is a .jsonl file."""
    drafter: Path = _setting(_path, "DIR", Path())
    """A drafter's folder or Hugging Face name, or the folder of a finished run."""
    checkpoint: Path = _setting(_path, "DIR", Path())
    """A checkpoint's folder, or a run's folder to use its newest checkpoint."""
    max_rows: int | None = _setting(_integer(1), "N")
    """Read only this many rows from the start of the data. Default: all rows."""
    bad_rows: str = _setting(_choice("stop", "skip"), "HOW", "stop")
    """What to do about unusable rows: `stop` with an error, or `skip` and count them."""
    thinking: bool | None = _setting(_switch, "BOOL")
    """Whether the target reasons first: the chat template's `enable_thinking`, `true` or `false`.
    Use the value that you will serve with. Default: the template's own."""
    max_new_tokens: int = _setting(_integer(1), "N", 1024)
    """The maximum length in tokens of a response that the target generates."""
    prepare_batch_size: int = _setting(_integer(1), "N", 32)
    """Prompts that each device answers at once. Prompts over 1,024 tokens get smaller batches."""
    token_cache: Path | None = _setting(_path, "DIR")
    """A folder for tokenized data, which runs may share. Default: `tokens/` in the output."""

    block_size: int = _setting(_integer(2), "N", 16)
    """Slots in a block: one known token (the anchor), and the tokens drafted after it."""
    drafter_layers: int = _setting(_integer(1), "N", 5)
    """The number of layers in the drafter."""
    drafter_mlp_width: int | None = _setting(_integer(1), "N")
    """The drafter's MLP size. Default: the target's, or 3 times its hidden size if it has none."""
    target_layer_ids: tuple[int, ...] | None = _setting(_layers, "LIST")
    """The target layers whose outputs the drafter reads, such as `1,9,17`. They count from 0, and
    the last layer is not allowed. Default: evenly spaced."""
    mask_token_id: int | None = _setting(_integer(0), "N")
    """The token that fills the slots to draft. It must not occur in the data.
    Default: an unused embedding row, or else the last reserved token."""

    steps: int | None = _setting(_integer(1), "N")
    """Optimizer steps in the whole run. Default: enough for `epochs`."""
    epochs: float = _setting(_above_zero("6"), "X", 6.0)
    """Passes over the data, roughly. Setting `steps` overrides this, except that the `--epochs`
    flag overrides a recipe's `steps`."""
    seed: int = _setting(_integer(0), "N", 0)
    """The random seed for the initial weights, the order of the data, the anchors and sampling."""
    batch_tokens: int | None = _setting(_integer(2), "N")
    """Tokens in a packed batch. Longer rows are cut. Default: 3072 on CUDA, 1024 on a CPU."""
    anchors: int | None = _setting(_integer(1), "N")
    """Blocks to train on in each batch. Default: 512 on CUDA, 32 on a CPU."""
    batches_per_step: int = _setting(_integer(1), "N", 4)
    """Batches in a step. Use a multiple of the total number of drafter threads on all ranks."""
    lr: float = _setting(_above_zero("6e-4"), "X", 6e-4)
    """The peak learning rate, reached after the warm-up and followed by a cosine decay."""
    warmup_ratio: float = _setting(_fraction, "X", 0.04)
    """The fraction of the steps over which the learning rate rises to its peak."""
    loss_weights: str = _setting(_choice("decay", "dpace"), "HOW", "decay")
    """How to weight a block's slots in the loss: `decay` (by position) or `dpace` (D-PACE)."""
    loss_gamma: float | None = _setting(_above_zero("7"), "X")
    """Slots over which `decay` falls by a factor of e. Default: 4, 5, 7 for blocks of 8, 10, 16."""
    max_skipped_steps: int = _setting(_integer(1), "N", 10)
    """Stop after this many consecutive steps whose loss or gradient is not finite."""

    checkpoint_every: int = _setting(_integer(1), "N", 500)
    """Steps between checkpoints."""
    keep_checkpoints: int = _setting(_integer(2), "N", 3)
    """How many checkpoints to keep. At least 2, so that there is one to fall back to."""
    held_out_rows: int | None = _setting(_integer(0), "N")
    """Evenly spaced rows of the data to validate on, and never train on.
    Default: one row in fifty, up to 64; none with `held_out_data`."""
    held_out_data: Path | None = _setting(_path, "FILE")
    """A separate file of rows to validate on. Default: none."""
    held_out_every: int = _setting(_integer(1), "N", 500)
    """Steps between validations. The last step is always validated."""
    trackers: tuple[str, ...] = _setting(_trackers, "LIST", ())
    """Also log to `tensorboard`, `wandb` or both. Install them yourself. Default: none."""

    target_devices: tuple[str, ...] | None = _setting(_device_groups, "LIST")
    """The devices that run the target, one thread each, such as `cuda:0,cuda:1`. An entry such
    as `cuda:0+cuda:1` splits one copy over those GPUs. `eval` uses only the first entry.
    Default: `cuda:0`, or `cpu` without a GPU."""
    drafter_devices: tuple[str, ...] | None = _setting(_devices, "LIST")
    """The devices that train the drafter, one thread each. Default: the first target device."""
    dtype: str | None = _setting(_choice("float32", "bfloat16"), "TYPE")
    """`float32` or `bfloat16`, for the target, and for the drafter's and Muon's matrix products.
    A CPU without instructions for `bfloat16` runs it many times slower.
    Default: `bfloat16` if every device is an Ampere or later GPU, or else `float32`."""

    backend: str | None = _setting(_choice("nccl", "gloo"), "NAME")
    """How torchrun's ranks communicate: `nccl` or `gloo`.
    Default: `nccl` if every rank's first drafter device is a GPU and a test pattern comes through
    NCCL, or else `gloo`."""
    shard_optimizer: bool = _setting(_switch, "BOOL", False)
    """Split Adam's state between the ranks to save memory. It may change when a run resumes."""
    rank_timeout: float = _setting(_seconds, "SECONDS", 600.0)
    """A rank counts as hung if one step, validation or save takes longer than this."""
    start_timeout: float = _setting(_seconds, "SECONDS", 7200.0)
    """A rank counts as hung if loading, preparing the data or compiling takes longer than this."""

    fast: str = _setting(_choice("auto", "off"), "HOW", "auto")
    """`auto` uses each part of the tuned CUDA path that passes a check on your GPUs, and `off` uses
    the slower reference code. It may change when a run resumes."""
    cuda_graphs: bool = _setting(_switch, "BOOL", False)
    """Replay batches as CUDA graphs, which helps when many GPUs share the process, and takes more
    memory. It needs `fast: auto`, and has not yet run on a GPU."""

    temperature: float = _setting(_number("a number, 0 or more", lambda x: x >= 0), "T", 0.0)
    """The temperature at which the target writes responses; 0 is greedy. Use the value that you
    will serve with."""

    method: str | None = _setting(_choice("dflash", "dflash2"), "NAME")
    """`dflash`, or `dflash2`, which adds convolutions over a block and a selector that picks each
    draft to suit the one before. Default: `dflash`."""
    sliding_window: int | None = _setting(_integer(2), "W")
    """Limit every layer of the drafter to the last W positions, such as 2048. W is `block_size` or
    more. Default: no window."""
    init_from: str | None = _setting(_name, "DRAFTER")
    """Start from the weights and the shape of this drafter, a folder or a Hugging Face name, with a
    new optimizer. Default: random weights."""
    optimizer: str = _setting(_choice("adamw", "muon"), "NAME", "adamw")
    """`adamw`, or `muon`, which learns faster in each step and stores less. It cannot be sharded,
    and cannot change when a run resumes."""

    endpoint: str | None = _setting(_endpoint, "URL")
    """An OpenAI-compatible server of the target, such as `http://gpu.example.com:8000/v1`, that
    writes the responses for `prepare`. Its key is read from `OPENAI_API_KEY`. Default: none."""
    endpoint_model: str | None = _setting(_name, "NAME")
    """The server's name for the target. Default: `target`, or the only model that it lists."""
    endpoint_requests: int = _setting(_integer(1, 1000), "N", 64)
    """Requests that the server gets at once, up to 1000."""
    endpoint_timeout: float = _setting(_seconds, "SECONDS", 600.0)
    """How long to wait for one response, including its time in the server's queue."""
    endpoint_retries: int = _setting(_integer(0), "N", 10)
    """Retries of a request after a 429, a 5xx, a lost connection or a timeout."""

    @property
    def skip_bad(self) -> bool:
        return self.bad_rows == "skip"

    @property
    def sampling_key(self) -> list[float]:
        """What stored responses depend on. Greedy ones do not depend on the seed."""
        return [self.temperature, self.seed] if self.temperature else []


def _described_fields() -> Iterator[Field[Any]]:
    """Add each field's docstring to its metadata. Python keeps those only in the source."""
    source: Any = ast.parse(inspect.getsource(Settings)).body[0]
    docstrings = [node.value for node in source.body[1:] if isinstance(node, ast.Expr)]
    for spec, docstring in zip(fields(Settings), docstrings, strict=True):
        text = one_line(ast.literal_eval(docstring))
        if spec.default not in (None, (), "", Path()):
            text += f" Default: `{str(spec.default).lower().removesuffix('.0')}`."
        spec.metadata = MappingProxyType({**spec.metadata, "help": text})
        yield spec


FIELDS = {spec.name: spec for spec in _described_fields()}
LISTS = tuple(name for name, spec in FIELDS.items() if spec.metadata["metavar"] == "LIST")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(name: str, text: str) -> Any:
    """Parse a setting's text. Raises ValueError with what the value must be."""
    try:
        return FIELDS[name].metadata["parse"](text.strip())
    except ValueError as error:
        raise ValueError(f"must be {error}, not {text!r}") from None
