"""metrics.jsonl: exactly one JSON object per step, even when the run resumes."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.utils.errors import writing
from trainer.utils.files import move_aside, replacing

_NEXT_STEP = "the same command resumes from the last checkpoint"
_KEYS = {"step", "loss", "acc", "lr", "grad_norm", "tokens", "tokens_per_s"}


class Metrics:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Drop the lines after `resumed_step`, since those steps are about to run again."""
        self._path = path
        if path.exists():
            with writing(path, _NEXT_STEP), replacing(path) as scratch:
                with path.open("rb") as old, scratch.open("wb") as new:
                    new.writelines(line for line in old if 0 < _step_of(line) <= resumed_step)
                keep_if_foreign(path)

    def append(self, record: Mapping[str, Any]) -> None:
        with writing(self._path, _NEXT_STEP), self._path.open("a") as file:
            file.write(json.dumps(finite(record)) + "\n")


def finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity with None, since JSON has neither."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def keep_if_foreign(path: Path) -> None:
    """Move a metrics file aside if it has lines that a trainer did not write."""
    with writing(path, _NEXT_STEP), suppress(FileNotFoundError), path.open("rb") as file:
        if any(line.strip() and not _step_of(line) and not _is_torn(line) for line in file):
            move_aside(path)


def _step_of(line: bytes) -> int:
    """The step of a complete line that a trainer wrote, or else 0."""
    try:
        record = json.loads(line)
        return int(record["step"]) if line.endswith(b"\n") and record.keys() >= _KEYS else 0
    except (ValueError, KeyError, TypeError):
        return 0


def _is_torn(line: bytes) -> bool:
    return not line.endswith(b"\n") and b'{"step": '.startswith(line[:9])
