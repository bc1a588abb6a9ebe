"""Data sets of the Hugging Face Hub, or folders laid out like them.

One is named NAME, NAME:CONFIG or NAME:CONFIG:SPLIT, and an empty part takes its default.
`datasets` finds its files. It reads them only where our own readers cannot, since it holds a whole
JSON array or Parquet row group in memory, and refuses rows of unlike shapes.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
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

_OF_ONE_SPLIT = ("dataset_info.json", "state.json")
_METADATA = {"README.md", "dataset_infos.json", "dataset_dict.json", *_OF_ONE_SPLIT}
# What ends like this is a path, even if it is missing.
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|parquet|gz|csv|tsv|txt|arrow|zip|zst)", re.IGNORECASE)
_PARTS = re.compile(r"(.+?)(?::([^:/]*)(?::([\w.+]*))?)?", re.DOTALL)


@dataclass(frozen=True)
class Listing:
    files: Sequence[Source] = ()
    """Empty if only `HubData.records` can read the data set."""
    rows: int | None = None
    """How many rows the card says that they hold."""


@dataclass(frozen=True)
class HubData:
    name: str
    config: str | None
    split: str

    @staticmethod
    def named_by(path: Path) -> "HubData | None":
        """The data set that `path` names, or None if it is an ordinary path, even a wrong one."""
        # A copy of a data set has only metadata at its top, which says what its other files are.
        entries = set(os.listdir(path) if os.path.isdir(path) else ())
        if entries & _METADATA and not any(map(DATA_NAME.fullmatch, entries - _METADATA)):
            return HubData(str(path), None, "train")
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

    @property
    def is_saved(self) -> bool:
        """Whether `Dataset.save_to_disk` wrote it. It then has one split, without a name."""
        return all(os.path.isfile(Path(self.name, name)) for name in _OF_ONE_SPLIT)

    def listing(self, where: Path, *, whole: bool) -> Listing:
        """Find the files of the split.

        The `whole` split is downloaded, once. Otherwise it is streamed, so that a few rows of a
        huge one are quick to get.
        """
        with self._loading(where):
            from datasets import load_dataset_builder

            if not os.path.isdir(self.name):
                return _from_hub(self, whole=whole)
            if self.is_saved:
                if self.config or self.split != "train":
                    raise ValueError("save_to_disk wrote it, so it has no configs or splits")
                return Listing()
            builder = load_dataset_builder(self.location, self.config)
            return _listing(builder, self.split, whole=whole)

    def records(self, where: Path, *, whole: bool) -> Iterator[tuple[str, Any]]:
        """Yield (location, record), as `datasets` reads them."""
        with self._loading(where):
            from datasets import load_dataset, load_from_disk

            load = functools.partial(load_dataset, self.location, self.config, split=self.split)
            if self.is_saved:
                rows = _from_cache(load_from_disk(self.location))
            else:
                rows = _from_cache(load()) if whole else load(streaming=True)
            for number, record in enumerate(rows, 1):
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
def _from_hub(data_set: HubData, *, whole: bool) -> Listing:
    from datasets import load_dataset_builder

    key = digest(dataclasses.astuple(data_set))
    try:
        builder = load_dataset_builder(data_set.name, data_set.config)
    except Exception as error:  # An outage comes as one of many kinds of failure.
        if not (earlier := remote.remembered(key)):
            raise
        log.notice(f"data: using the last download of {data_set.name}: {reason_for(error)}")
        return Listing(earlier)
    if not builder.config.data_files:
        # The Hub is out of reach, and `datasets` has fallen back on its own cache.
        return Listing(remote.remembered(key))
    listing = _listing(builder, data_set.split, whole=whole)
    if whole:
        remote.remember(key, listing.files)
    return listing


def _listing(builder: Any, split: str, *, whole: bool) -> Listing:
    splits = {str(name): files for name, files in builder.config.data_files.items()}
    names = list(splits) if split == "all" else split.split("+")
    if unknown := [name for name in names if name not in splits]:
        raise ValueError(f"it has no split {unknown[0]!r}, only {', '.join(splits)}")
    files = [file for name in names for file in splits[name]]
    if _has_options(builder.config) or not all(DATA_NAME.fullmatch(Path(f).name) for f in files):
        return Listing()
    counts = {name: info.num_examples for name, info in (builder.info.splits or {}).items()}
    rows = sum(counts[name] for name in names) if all(map(counts.get, names)) else None
    return Listing(remote.sources(files, whole=whole), rows)


def _has_options(config: Any) -> bool:
    """Whether the card says how to read its files, with Parquet's `filters` or JSON's `field`."""
    from datasets import BuilderConfig

    general = {"features", *(field.name for field in dataclasses.fields(BuilderConfig))}
    options = (field for field in dataclasses.fields(config) if field.name not in general)
    return any(getattr(config, option.name) != option.default for option in options)


def _from_cache(data_set: Any) -> Iterator[Any]:
    """Read the cached files in batches. Iterating the data set would map all of it into memory."""
    import pyarrow.ipc

    for shard in data_set.cache_files:
        with open(shard["filename"], "rb") as file:
            for batch in pyarrow.ipc.open_stream(file):
                yield from map(data_set.features.decode_example, batch.to_pylist())
