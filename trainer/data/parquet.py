"""The records of a Parquet file, a few at a time."""

import gzip
import importlib.util
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any

from trainer.utils.errors import InputError, missing_packages, one_line
from trainer.utils.text_io import Source

_ROWS = 256


class WithJson(dict[str, Any]):
    """A record as it is stored, in which `columns` hold values of Parquet's type JSON, as text.

    `datasets` gives that type to values of unlike shapes, such as turns with tool calls.
    """

    def __init__(self, record: dict[str, Any], columns: list[Any]) -> None:
        super().__init__(record)
        self._columns = columns

    def parsed(self, only: type = object) -> dict[str, Any]:
        """The record with those values parsed that are JSON for the type `only`."""
        return self | {c.name: _parsed(self[c.name], c.type, only) for c in self._columns}


def parquet_records(file: IO[bytes], path: Source) -> Iterator[dict[str, Any]]:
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
            columns = [c for c in table.schema_arrow if _holds_json(c.type)]
            for batch in table.iter_batches(_ROWS, use_threads=False):
                for record in batch.to_pylist():
                    yield WithJson(record, columns) if columns else record
        except (pyarrow.ArrowException, OSError) as error:
            reason = one_line(error)
            raise InputError(f"{path} is damaged Parquet: {reason}", "copy it again") from error
        except (OverflowError, ValueError) as error:
            raise InputError(
                f"{path} holds a value that Python cannot read: {error}",
                "remove or correct its column, which may be one of dates",
            ) from error


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: Any) -> bool:
    return _is_json(kind) or any(_holds_json(kind.field(n).type) for n in range(kind.num_fields))


def _parsed(value: Any, kind: Any, only: type) -> Any:
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type, only) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type, only) for item in value]
    if isinstance(value, str) and _is_json(kind):
        # Parquet does not check such a value. One that is no JSON stays a string.
        with suppress(ValueError, RecursionError):
            return found if isinstance(found := json.loads(value), only) else value
    return value
