"""Streaming the records of JSONL, JSON and Parquet files, each with its file and line.

The format is detected from a file's content, not from its name.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainer.data.hub import DATA_NAME, HubData
from trainer.data.parquet import parquet_records
from trainer.utils import text_io
from trainer.utils.errors import InputError
from trainer.utils.text_io import Source

Record = tuple[str, Any]

_CHUNK = 2**16
_REPAIR = "correct the file, or copy it again if it was cut short"


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for a line that is not JSON. The lines after it can still be read."""

    reason: str


def read_records(path: Path, *, whole: bool = True) -> Iterator[Record]:
    """Yield (location, record) from a file, a folder of shards or a Hub data set.

    `whole` is false if only the first records will be read.
    """
    data_set = HubData.named_by(path)
    files = data_set.listing(path, whole=whole).files if data_set else shards(path)
    if data_set and not files:
        yield from data_set.records(path, whole=whole)
    for shard in files:
        with text_io.open_bytes(shard) as file:
            start = text_io.peek(file)
            # A copy that was cut short may leave nothing, or zeros. As JSONL, that has no rows.
            is_blank_parquet = not any(start) and str(shard).lower().endswith(".parquet")
            if start == b"PAR1" or is_blank_parquet:
                records = parquet_records(file, shard)
                yield from ((f"{shard} (row {n})", record) for n, record in enumerate(records, 1))
            else:
                yield from _json(text_io.as_text(file, shard), shard)


def shards(path: Path) -> list[Path]:
    if path.is_dir():
        if found := sorted(p for p in path.iterdir() if DATA_NAME.fullmatch(p.name)):
            return found
        raise InputError(
            f"{path} holds no .jsonl, .json or .parquet file",
            "name a data file, or a folder of them; subfolders are not searched, "
            f"unless `datasets` reads them, as with {path}::train",
        )
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device, and the data is read more than once",
            "save it to a file first",
        )
    return [path]


def _json(source: IO[str], path: Source) -> Iterator[Record]:
    start = source.read(_CHUNK).lstrip()
    source.seek(0)
    if re.match(r"\[|\{ *\n", start):
        yield from _json_values(source, path)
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


def _json_values(source: IO[str], path: Source) -> Iterator[Record]:
    """Yield the items of a JSON array, or indented objects in sequence, a chunk at a time.

    `raw_decode` parses each one as `json.loads` parses a line. ijson would refuse the NaN that
    Python writes, and json-stream a whole file for one broken escape. Neither tells the line.
    """
    unread, line, count, in_array = "", 1, 0, False
    while True:
        stripped = unread.lstrip()
        line, unread = line + unread.count("\n", 0, len(unread) - len(stripped)), stripped
        if unread.startswith(("]", ",") if in_array else "["):
            in_array, unread = unread[0] != "]", unread[1:]
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(unread)
        except json.JSONDecodeError as error:
            cut_off = error.pos > len(unread) - 16 or "Unterminated" in error.msg
            if cut_off and len(unread) > text_io.LONGEST_LINE:
                raise text_io.too_long(f"{path}:{line}") from None
            if cut_off and (more := source.read(max(_CHUNK, len(unread)))):
                text_io.require_decoded(unread := unread + more, path, line)
                continue
            if not unread and not in_array:
                return
            reason = error.msg if unread else "the file ends inside its JSON array"
            where = f"{path}:{line + error.lineno - 1}"
            raise InputError(f"{where}: not valid JSON: {reason}", _REPAIR) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: {_invalid(error)}", _REPAIR) from None
        count += 1
        yield f"{path}:{line} (row {count})", value
        line, unread = line + unread.count("\n", 0, end), unread[end:]
