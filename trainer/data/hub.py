"""Data sets of the Hugging Face Hub, or folders laid out like them.

One is named NAME, NAME:CONFIG or NAME:CONFIG:SPLIT, and an empty part takes its default.
`datasets` finds its files. It reads them only where our own readers cannot, since it holds a whole
JSON array or Parquet row group in memory, and refuses rows of unlike shapes.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.data import remote
from trainer.utils import log
from trainer.utils.errors import InputError, install_command, reason_for
from trainer.utils.files import digest
from trainer.utils.text_io import Source

HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
"""A model or a data set, as OWNER/NAME."""
DATA_NAME = re.compile(r"[^.].*\.(jsonl|ndjson|json|parquet)(\.gz)?", re.IGNORECASE)
"""The files that our own readers take."""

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
        on_hub = HUB_NAME.fullmatch(name)
        if config is None:
            # A missing file in a folder that exists is a mistyped path.
            wanted = on_hub and not _FILE_NAME.fullmatch(name) and not os.path.lexists(on_hub[1])
        else:
            wanted = os.path.isdir(name) or (on_hub and not os.path.lexists(name))
        return HubData(name, config or None, split or "train") if wanted else None

    @property
    def location(self) -> str:
        """To `datasets`, a bare name such as `parquet` is a format, even if a folder has it."""
        return os.path.abspath(self.name) if os.path.isdir(self.name) else self.name

    def files(self, where: Path, *, whole: bool) -> list[Source]:
        """The files of the split, or none if only `records` can read them.

        The `whole` split is downloaded, once. Otherwise it is streamed, so that a few rows of a
        huge one are quick to get.
        """
        with self._loading(where):
            if os.path.isdir(self.name):
                return remote.sources(_listed(self) or [], whole=whole)
            return _from_hub(self, whole=whole)

    def records(self, where: Path, *, whole: bool) -> Iterator[tuple[str, Any]]:
        """Yield (location, record), as `datasets` reads them."""
        with self._loading(where):
            from datasets import load_dataset

            rows = load_dataset(self.location, self.config, split=self.split, streaming=not whole)
            for number, record in enumerate(_from_cache(rows) if whole else rows, 1):
                yield f"{where} (row {number})", record

    @contextmanager
    def _loading(self, where: Path) -> Iterator[None]:
        is_local = os.path.isdir(self.name)
        no_path = "" if is_local else f"{self.name} is no file or folder in {Path.cwd()}, and "
        try:
            # Not `import datasets`, which a project's own folder of that name would satisfy.
            from datasets import disable_progress_bars
        except ImportError:
            raise InputError(
                f"{no_path}reading {where} as a data set needs the package datasets",
                f"check the path, or install with: {install_command(['datasets'])}",
            ) from None
        if not os.isatty(2):
            disable_progress_bars()
        try:
            yield
        except Exception as error:  # Its loaders share no base class for their failures.
            raise InputError(
                f"{no_path}cannot load the data set {where}: {reason_for(error)}",
                "check the path, or name a data set as NAME:CONFIG:SPLIT, such as "
                "openai/gsm8k:main:train; a gated one needs HF_TOKEN",
            ) from error


# Once for each process, so that every pass reads the same revision.
@functools.cache
def _from_hub(data_set: HubData, *, whole: bool) -> list[Source]:
    key = digest(dataclasses.astuple(data_set))
    try:
        listed = _listed(data_set)
    except Exception as error:
        if not (earlier := remote.remembered(key)):
            raise
        log.notice(f"data: using the last download of {data_set.name}: {reason_for(error)}")
        return earlier
    if listed is None:
        return remote.remembered(key)
    files = remote.sources(listed, whole=whole)
    if whole:
        remote.remember(key, files)
    return files


def _listed(data_set: HubData) -> list[str] | None:
    """The split's paths or URLs, if our readers take them all.

    None means that the Hub is out of reach, and that `datasets` has fallen back on its own cache.
    """
    from datasets import BuilderConfig, load_dataset_builder

    config = load_dataset_builder(data_set.location, data_set.config).config
    if not config.data_files:
        return None
    splits = {str(name): files for name, files in config.data_files.items()}
    names = list(splits) if data_set.split == "all" else data_set.split.split("+")
    if unknown := [name for name in names if name not in splits]:
        raise ValueError(f"it has no split {unknown[0]!r}, only {', '.join(splits)}")
    files = [file for name in names for file in splits[name]]
    # A card may set options of the format, such as Parquet's `filters` or JSON's `field`.
    options = dataclasses.fields(config)[len(dataclasses.fields(BuilderConfig)) :]
    plain = all(getattr(config, option.name) == option.default for option in options)
    return files if plain and all(DATA_NAME.fullmatch(Path(file).name) for file in files) else []


def _from_cache(data_set: Any) -> Iterator[Any]:
    """Read the cached files in batches. Iterating the data set would map all of it into memory."""
    import pyarrow.ipc

    for shard in data_set.cache_files:
        with open(shard["filename"], "rb") as file:
            for batch in pyarrow.ipc.open_stream(file):
                yield from map(data_set.features.decode_example, batch.to_pylist())
