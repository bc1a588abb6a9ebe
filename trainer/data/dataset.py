"""A data set: its rows are validated once, and then streamed from disk on every pass."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.data.hub import HubData, Listing
from trainer.data.parquet import WithJson
from trainer.data.readers import Unreadable, read_records, shards
from trainer.data.rows import SHAPES, Row, parse_row
from trainer.utils import log
from trainer.utils.errors import InputError
from trainer.utils.files import ListDigest, digest

_MAX_ERRORS_SHOWN = 10


@dataclass(frozen=True)
class Data:
    path: Path
    count: int
    unanswered: int
    """How many of the rows end without a response."""
    fingerprint: str
    """A hash of the rows, which does not depend on the path, format or encoding."""
    plain: bool = True
    """Whether no row has reasoning, tool calls or a weight of 0."""
    legacy: bool = False
    """Whether the rows are read as release 0.2.0 read them."""
    limit: int | None = None
    """The most rows that were asked for."""

    @cached_property
    def as_legacy(self) -> "Data":
        """The same files as release 0.2.0 read them, without the rows that it refused."""
        return _scan(self.path, self.limit, legacy=True)[0]

    def described(self) -> dict[str, Any]:
        """What a checkpoint records of the rows."""
        return {"rows": self.count, "fingerprint": self.fingerprint, "legacy": self.legacy}

    def __iter__(self) -> Iterator[Row]:
        seen = ListDigest()
        good = (row for row in _parsed(self.path, self.limit, self.legacy) if isinstance(row, Row))
        for row in itertools.islice(good, self.count):
            seen.append(digest(row.to_json()))
            yield row
        if seen.result() != self.fingerprint:
            raise InputError(
                f"{self.path} changed while it was being read",
                "run this again once nothing is writing to it",
            )


def read_data(path: Path, limit: int | None = None, *, skip_bad: bool = False) -> Data:
    listing = Listing()
    if data_set := HubData.named_by(path):
        log.notice(f"data: reading {path} as a Hugging Face data set")
        listing = data_set.listing(path, whole=limit is None)
    elif path.is_dir():
        listing = Listing(shards(path))
    if names := [Path(str(file)).name for file in listing.files]:
        shown = names if len(names) <= 8 else [*names[:4], "...", *names[-4:]]
        log.notice(f"data: reading {log.count(len(names), 'file')} of {path}: {', '.join(shown)}")
    data, bad, report = _scan(path, limit, legacy=False)
    if limit is None and listing.rows and listing.rows != data.count + bad:
        log.notice(
            f"warning: {path} has {log.count(data.count + bad, 'row')}, but its card says "
            f"{listing.rows}: look for a file that is missing, or left from another version"
        )
    if report:
        if not data.count:
            raise InputError(report, SHAPES)
        if not skip_bad:
            raise InputError(report, f"{SHAPES}\n  correct them, or pass --bad-rows skip")
        log.notice(f"data: dropped {report}")
    if not data.count:
        raise InputError(f"{path} holds no rows", SHAPES)
    return data


def _scan(path: Path, limit: int | None, *, legacy: bool) -> tuple[Data, int, str]:
    """Read the rows once. Also returns the count of bad ones, and a report if there are any."""
    count = unanswered = bad = 0
    errors: list[str] = []
    seen, plain = ListDigest(), True
    for row in _parsed(path, limit, legacy):
        if count == limit:
            log.notice(f"data: using only the first {log.count(count, 'row')} of {path} (max_rows)")
            break
        if isinstance(row, Row):
            count, unanswered = count + 1, unanswered + row.needs_response
            plain = plain and row.is_plain
            seen.append(digest(row.to_json()))
        elif (bad := bad + 1) <= _MAX_ERRORS_SHOWN:
            errors.append(row)
    more = [f"and {bad - len(errors)} more"] if bad > len(errors) else []
    report = "\n  ".join([log.count(bad, "bad row"), *errors, *more]) if bad else ""
    return Data(path, count, unanswered, seen.result(), plain, legacy, limit), bad, report


def _parsed(path: Path, limit: int | None, legacy: bool) -> Iterator[Row | str]:
    """Yield each row, or a message that says what is wrong with it."""
    for where, record in read_records(path, whole=limit is None):
        if isinstance(record, Unreadable):
            yield f"{where}: {record.reason}"
            continue
        try:
            yield _row(record, where, legacy)
        except ValueError as error:
            yield f"{where}: {error}"


def _row(record: Any, where: str, legacy: bool) -> Row:
    if legacy or not isinstance(record, WithJson):
        return parse_row(record, where, legacy=legacy)
    try:
        return parse_row(record.parsed(), where)
    except ValueError:
        # `datasets` stores a text that is valid JSON, such as the answer 42, without quotes.
        with suppress(ValueError):
            return parse_row(record.parsed(only=str), where)
        raise
