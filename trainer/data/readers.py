"""Streaming the records of JSONL, JSON and Parquet files, each with the place where it stands.

A file's content decides its format, and its name does not.
"""

import gzip
import importlib.util
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainer.utils import text_io
from trainer.utils.errors import InputError, missing_packages

Record = tuple[str, Any]

_DATA_NAME = re.compile(r"[^.].*\.(jsonl|ndjson|json|parquet)(\.gz)?", re.IGNORECASE)
_CHUNK = 2**16
_PARQUET_ROWS = 256


@dataclass(frozen=True)
class Unreadable:
    """Stands for a line that is not JSON. The lines after it can still be read."""

    reason: str


def read_records(path: Path) -> Iterator[Record]:
    """`path` is a file, or a folder of shards."""
    for shard in shards(path):
        with text_io.open_bytes(shard) as file:
            if text_io.peek(file) == b"PAR1":
                yield from _parquet(file, shard)
            else:
                yield from _json(text_io.as_text(file, shard), shard)


def shards(path: Path) -> list[Path]:
    if path.is_dir():
        if found := sorted(p for p in path.iterdir() if _DATA_NAME.fullmatch(p.name)):
            return found
        raise InputError(
            f"{path} holds no .jsonl, .json or .parquet file",
            "name a data file, or the folder that holds the shards themselves",
        )
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device, and the data is read more than once",
            "save it to a file first",
        )
    return [path]


def _json(source: IO[str], path: Path) -> Iterator[Record]:
    opening = source.read(_CHUNK).lstrip()
    source.seek(0)
    if opening.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer", "fetch the data with: git lfs pull")
    if re.match(r"\[|\{ *\n", opening):
        yield from _Values(source, path)
        return
    for number, line in text_io.lines(source, path):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                record = Unreadable(_invalid(error))
            yield f"{path}:{number}", record


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} (column {error.colno})"
    return "not valid JSON: it nests too deeply, or holds a number that is too long"


class _Values:
    """The items of a JSON array, or indented objects one after another, a chunk at a time."""

    def __init__(self, source: IO[str], path: Path) -> None:
        self._source, self._path = source, path
        self._ahead, self._line = "", 1

    def __iter__(self) -> Iterator[Record]:
        count, in_array = 0, False
        while symbol := self._next_symbol():
            if symbol in ("]," if in_array else "["):
                in_array = symbol != "]"
                self._consume(1)
            else:
                count += 1
                yield f"{self._path}:{self._line} (row {count})", self._value()
        if in_array:
            raise InputError(
                f"{self._path}:{self._line}: the file ends inside its JSON array",
                "it was probably cut short; copy it again",
            )

    def _next_symbol(self) -> str:
        while True:
            self._consume(len(self._ahead) - len(self._ahead.lstrip()))
            if self._ahead or not self._read_more():
                return self._ahead[:1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._ahead)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._ahead) - 16 or "Unterminated" in error.msg
                if not (near_end and self._read_more()):
                    raise self._fault(error.lineno - 1, f"not valid JSON: {error.msg}") from None
            except (ValueError, RecursionError) as error:
                raise self._fault(0, _invalid(error)) from None
            else:
                self._consume(end)
                return value

    def _read_more(self) -> bool:
        if len(self._ahead) > text_io.LONGEST_LINE:
            raise text_io.too_long(f"{self._path}:{self._line}")
        more = self._source.read(max(_CHUNK, len(self._ahead)))
        text_io.require_decoded(more, self._path, self._line + self._ahead.count("\n"))
        self._ahead += more
        return bool(more)

    def _consume(self, length: int) -> None:
        self._line += self._ahead.count("\n", 0, length)
        self._ahead = self._ahead[length:]

    def _fault(self, lines_on: int, reason: str) -> InputError:
        return InputError(f"{self._path}:{self._line + lines_on}: {reason}", "correct the file")


def _parquet(file: IO[bytes], path: Path) -> Iterator[Record]:
    if not importlib.util.find_spec("pyarrow"):
        raise missing_packages(f"reading {path}", ["pyarrow"])
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        if isinstance(file, gzip.GzipFile):
            # Parquet is read out of order, and gzip starts over for each step back.
            unzipped = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unzipped)
            file = unzipped
        try:
            # Without a buffer, a whole row group is read at once, and it may be the whole file.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
            for number, record in enumerate((r for b in batches for r in b.to_pylist()), 1):
                yield f"{path} (row {number})", record
        except (pyarrow.ArrowException, OSError) as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{path} is damaged Parquet: {reason}", "copy it again") from error
