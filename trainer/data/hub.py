"""Data sets of the Hugging Face Hub, or folders laid out like them, read through `datasets`.

One is named NAME, NAME:CONFIG or NAME:CONFIG:SPLIT, and an empty part takes its default.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.utils.errors import InputError, install_command

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|parquet|gz|csv|tsv|txt|arrow|zip|zst)", re.IGNORECASE)
_PARTS = re.compile(r"(.+?)(?::([^:/]*)(?::([\w.+]*))?)?", re.DOTALL)


@dataclass(frozen=True)
class HubData:
    name: str
    config: str | None
    split: str

    @staticmethod
    def named_by(path: Path) -> "HubData | None":
        """The data set that `path` names, or None if it is an ordinary path, even a wrong one."""
        parts = _PARTS.fullmatch(str(path))
        if os.path.lexists(path) or not parts:
            return None
        name, config, split = parts.groups()
        on_hub = _HUB_NAME.fullmatch(name)
        if config is None:
            # A missing file in a folder that exists is a mistyped path.
            wanted = on_hub and not _FILE_NAME.fullmatch(name) and not os.path.lexists(on_hub[1])
        else:
            wanted = os.path.isdir(name) or (on_hub and not os.path.lexists(name))
        return HubData(name, config or None, split or "train") if wanted else None

    def records(self, where: Path, *, whole: bool) -> Iterator[tuple[str, Any]]:
        """Yield (location, record).

        The `whole` data set is downloaded once, into the cache of `datasets`. Otherwise it is
        streamed, so that a few rows of a huge one are quick to get.
        """
        is_local = os.path.isdir(self.name)
        no_path = "" if is_local else f"{self.name} is no file or folder in {Path.cwd()}, and "
        try:
            # Not `import datasets`, which a project's own folder of that name would satisfy.
            from datasets import disable_progress_bars, load_dataset
        except ImportError:
            raise InputError(
                f"{no_path}reading {where} as a data set needs the package datasets",
                f"check the path, or install with: {install_command(['datasets'])}",
            ) from None
        if not os.isatty(2):
            disable_progress_bars()
        try:
            rows = load_dataset(self.name, self.config, split=self.split, streaming=not whole)
            for number, record in enumerate(_from_cache(rows) if whole else rows, 1):
                yield f"{where} (row {number})", record
        except Exception as error:  # Its loaders share no base class for their failures.
            causes = filter(None, [error, error.__cause__])
            reason = " ".join(": ".join(map(str, causes)).split())
            raise InputError(
                f"{no_path}cannot load the data set {where}: {reason}",
                "check the path, or name a data set as NAME:CONFIG:SPLIT, such as "
                "openai/gsm8k:main:train; a gated one needs HF_TOKEN",
            ) from error


def _from_cache(data_set: Any) -> Iterator[Any]:
    """Read the cached files in batches. Iterating the data set would map all of it into memory."""
    import pyarrow.ipc

    for shard in data_set.cache_files:
        with open(shard["filename"], "rb") as file:
            for batch in pyarrow.ipc.open_stream(file):
                yield from map(data_set.features.decode_example, batch.to_pylist())
