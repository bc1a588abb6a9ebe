"""The records of a Parquet file, a few at a time."""

import gzip
import importlib.util
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any

from trainer.utils.errors import InputError, missing_packages
from trainer.utils.text_io import Source

_ROWS = 256


def parquet_records(file: IO[bytes], path: Source, *, parse_json: bool) -> Iterator[Any]:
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
            columns = [c for c in table.schema_arrow if parse_json and _holds_json(c.type)]
            for batch in table.iter_batches(_ROWS, use_threads=False):
                for record in batch.to_pylist():
                    yield record | {c.name: _parsed(record[c.name], c.type) for c in columns}
        except (pyarrow.ArrowException, OSError) as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{path} is damaged Parquet: {reason}", "copy it again") from error


def _is_json(kind: Any) -> bool:
    """`datasets` gives this type to values of unlike shapes, such as turns with tool calls."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: Any) -> bool:
    return _is_json(kind) or any(_holds_json(kind.field(n).type) for n in range(kind.num_fields))


def _parsed(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type) for item in value]
    if isinstance(value, str) and _is_json(kind):
        # Parquet does not check such a value. One that is no JSON stays a string.
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
