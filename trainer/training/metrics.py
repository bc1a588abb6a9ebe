"""metrics.jsonl: one object for each step, however often the run resumes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.utils.errors import writing
from trainer.utils.files import replacing

_NEXT_STEP = "the same command resumes from the last checkpoint"


class Metrics:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Forget the steps after `resumed_step`, which are about to run again."""
        self._path = path
        if path.exists():
            with (
                writing(path, _NEXT_STEP),
                replacing(path) as scratch,
                path.open("rb") as old,
                scratch.open("wb") as new,
            ):
                new.writelines(line for line in old if _is_within(line, resumed_step))

    def append(self, record: Mapping[str, Any]) -> None:
        with writing(self._path, _NEXT_STEP), self._path.open("a") as file:
            file.write(json.dumps(finite(record)) + "\n")


def finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN and no infinity, so they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _is_within(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False
