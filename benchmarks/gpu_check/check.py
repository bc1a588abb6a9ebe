"""What a check is, and what it is given. This imports no torch, so the runner holds no GPU."""

from dataclasses import dataclass
from pathlib import Path

from trainer.config.settings import Settings

ROOT = Path(__file__).parents[2]


class CheckFailed(Exception):
    pass


class Skipped(Exception):
    """This machine lacks something that the check needs."""


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    """`module:name` of a generator. It takes a `Setup`, and yields lines for the report."""
    timed: bool = False
    """Whether it needs the GPU to itself."""


@dataclass(frozen=True)
class Size:
    """The shape of a Qwen3 target, and the settings that train its drafter."""

    name: str
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    words: int
    settings: Settings


@dataclass(frozen=True)
class Setup:
    devices: tuple[str, ...]
    """Most checks use only the first."""
    folder: Path
    """A temporary folder, which all checks share."""
    full: Size
    """For timing, and for checking the very kernels that a run would use."""
    small: Size
    """For checks that train several times."""
    steps: int = 8


_PAPER = Settings(batch_tokens=3072, anchors=512, batches_per_step=8)
_FEW = Settings(batch_tokens=384, anchors=32, block_size=8, drafter_layers=2, batches_per_step=6)

SMALL = Size("a small target", 128, 6, 4, 2, 64, 512, _FEW)
# By the GiB of free GPU memory that each needs with `--fast off`, with some to spare.
FULL_SIZES = {
    52: Size("Qwen3-8B", 4096, 36, 32, 8, 128, 151936, _PAPER),
    21: Size("Qwen3-1.7B", 2048, 28, 16, 8, 128, 151936, _PAPER),
    0: Size("Qwen3-0.6B", 1024, 28, 16, 8, 128, 151936, _PAPER),
}
