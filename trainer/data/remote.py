"""The files of a data set that lie on a server: downloaded, or read in parts."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainer.utils.errors import InputError, reason_for
from trainer.utils.files import replacing
from trainer.utils.text_io import Source


def sources(files: list[str], *, whole: bool) -> list[Source]:
    """Make paths and URLs readable. `whole` downloads the URLs, unless they are in the cache."""
    from datasets import DownloadManager

    if whole:
        files = DownloadManager().download(files)
    return [_Url(file) if "://" in file else Path(file) for file in files]


def remember(key: str, files: Sequence[Source]) -> None:
    """Note what was downloaded, since only the Hub knows which files make a split."""
    # A cache that others share may be read-only.
    with suppress(OSError), replacing(_note(key)) as scratch:
        scratch.write_text(json.dumps(list(map(str, files))))


def remembered(key: str) -> list[Source]:
    """The files of the last complete download, if all of them are still there."""
    try:
        files = json.loads(_note(key).read_bytes())
    except (OSError, ValueError):
        return []
    return list(map(Path, files)) if all(map(os.path.isfile, files)) else []


def _note(key: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("dflashctl", "data-sets") / f"{key}.json"


@dataclass(frozen=True)
class _Url:
    url: str

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str, /) -> IO[bytes]:
        # It sends the Hub's token, and retries a dropped connection.
        from datasets.utils.file_utils import xopen

        with _fetching(self.url):
            return io.BufferedReader(_Stream(self.url, xopen(self.url, mode)))


class _Stream(io.RawIOBase):
    """Tells a failed request from a damaged file, which the readers would take it for."""

    def __init__(self, url: str, file: Any) -> None:
        self._url, self._file = url, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _fetching(self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _fetching(self._url):
            return int(self._file.seek(offset, whence))

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def _fetching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each protocol has a library, with failures of its own.
        raise InputError(
            f"cannot fetch {url}: {reason_for(error)}",
            "check the network, and run this again; a gated data set needs HF_TOKEN",
        ) from error
