"""What a run prints: progress on stdout, notices on stderr."""

import sys
import time
from collections.abc import Mapping

_THROTTLE_SECONDS = 15

_prefix = ""
_quiet = False


def name_rank(rank: int) -> None:
    """Prefix failures with the rank, as torch does, since a node's ranks share one log."""
    global _prefix
    _prefix = f"[rank{rank}]: "


def quiet(on: bool) -> None:
    """Silence notices, on a rank whose notices would only repeat another's."""
    global _quiet
    _quiet = on


def notice(text: str) -> None:
    if not _quiet:
        _write(text)


def failure(text: str) -> None:
    _write(_prefix + text.replace("\n", "\n" + _prefix))


def _write(text: str) -> None:
    # One write, so that two threads never share a line.
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


class Throttle:
    """Prints a long task's progress notices at most once every 15 seconds."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def notice(self, text: str) -> None:
        if time.monotonic() - self._last >= _THROTTLE_SECONDS:
            self._last = time.monotonic()
            notice(text)


def progress(record: Mapping[str, float], steps: int, *, on_gpu: bool = False) -> None:
    line = (
        f"step={record['step']}/{steps} loss={record['loss']:.4f} acc={record['acc']:.3f} "
        f"lr={record['lr']:.1e} tok/s={record['tokens_per_s']:.0f}"
    )
    if on_gpu and record.get("tflop_per_s") is not None:
        line += f" TFLOP/s={record['tflop_per_s']:.1f}"
    if record.get("mfu") is not None:
        line += f" mfu={record['mfu']:.3f}"
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")
