"""metrics.jsonl: one object for each step, however often the run resumes."""

import json
from collections.abc import Mapping
from pathlib import Path

from trainer.files import replacing


class Metrics:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Forget the steps after `resumed_step`, which are about to run again."""
        self._path = path
        if path.exists():
            with replacing(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
                new.writelines(line for line in old if _is_within(line, resumed_step))

    def append(self, record: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _is_within(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False
