"""Synthetic training logs of any size, from a fixed seed."""

import random
import string
from collections.abc import Callable
from pathlib import Path

_BLOCK_STEPS = 100_000
_RANDOM = random.Random(0)
_WORDS = ["".join(_RANDOM.choices(string.ascii_lowercase, k=2 + n % 8)) for n in range(5000)]


def _ordinary(step: int) -> str:
    """Progress lines, with an evaluation, a checkpoint, a sample and a warning now and then."""
    text = (
        f"step={step}/{_BLOCK_STEPS} loss={_RANDOM.uniform(1, 6):.4f} acc={_RANDOM.random():.3f} "
        f"lr={_RANDOM.uniform(1e-5, 6e-4):.1e} tok/s={_RANDOM.randrange(900, 90_000)}\n"
    )
    if step % 500 == 0:
        text += f"held-out: loss {_RANDOM.uniform(1, 6):.2f}\nsaved out/step-{step:08}\n"
        text += _prose(step)
    if step % 20_000 == 0:
        text += "HTTP Error 503 thrown while requesting a shard\nRetrying in 1s [Retry 1/5].\n"
    return text


def _bars(step: int) -> str:
    filled = "█" * (10 * step // _BLOCK_STEPS)
    return (
        f"\r\x1b[32mEpoch 0: {100 * step // _BLOCK_STEPS:3}%|{filled:10}| {step}/{_BLOCK_STEPS} "
        f"[01:00<09:00, {_RANDOM.uniform(1, 9):.2f}it/s, loss={_RANDOM.uniform(1, 6):.2f}]\x1b[0m"
    )


def _prose(_: int) -> str:
    return f"sample: {' '.join(_RANDOM.choices(_WORDS, k=20))}\n"


def _traceback(message: str) -> str:
    return (
        f'Traceback (most recent call last):\n  File "d.py", line 9, in get\n    f(x)\n{message}\n'
    )


def _varied(step: int) -> str:
    return _traceback(f"ValueError: row {step}: {' '.join(_RANDOM.choices(_WORDS, k=2))}")


def _retry(step: int) -> str:
    return (
        f"HTTP Error 503 for shard {_RANDOM.choice(_WORDS)}-{step}\nRetrying in 1s [Retry 1/5].\n"
    )


# What a job prints when it catches an error again and again.
FLOODS: dict[str, Callable[[int], str]] = {
    "one traceback": lambda _: _traceback("ValueError: this row is damaged"),
    "varied tracebacks": _varied,
    "tracebacks and steps": lambda step: (
        f"{_varied(step)}step={step} loss={_RANDOM.random():.4f}\n"
    ),
    "tracebacks about NaN": lambda step: _traceback(f"ValueError: row {step} holds nan"),
    "retries": _retry,
    "logged errors": lambda step: f"2031-01-02 03:04:05 ERROR data: cannot read row {step}\n",
}
KINDS: dict[str, Callable[[int], str]] = {"ordinary": _ordinary, "bars": _bars, "prose": _prose}
KINDS |= FLOODS


def write_log(path: Path, kind: str, size: int) -> None:
    """About `size` bytes, as repeats of one block that is far larger than any cache of ours."""
    block = "".join(map(KINDS[kind], range(1, _BLOCK_STEPS))).encode() + b"\n"
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        file.write(block[: size % len(block)].decode(errors="ignore").encode() + b"\n")
