"""A data set: its rows are validated once, and then streamed from disk on every pass."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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

    def __iter__(self) -> Iterator[Row]:
        seen = ListDigest()
        good = (row for row in _parsed(self.path) if isinstance(row, Row))
        for row in itertools.islice(good, self.count):
            seen.append(digest(row.to_json()))
            yield row
        if seen.result() != self.fingerprint:
            raise InputError(
                f"{self.path} changed while it was being read",
                "run this again once nothing is writing to it",
            )


def read_data(path: Path, limit: int | None = None, *, skip_bad: bool = False) -> Data:
    if path.is_dir():
        names = [shard.name for shard in shards(path)]
        shown = names if len(names) <= 8 else [*names[:4], "...", *names[-4:]]
        log.notice(f"data: reading {log.count(len(names), 'file')} of {path}: {', '.join(shown)}")
    count = unanswered = bad = 0
    errors: list[str] = []
    seen = ListDigest()
    for row in _parsed(path):
        if count == limit:
            log.notice(f"data: using only the first {log.count(count, 'row')} of {path} (max_rows)")
            break
        if isinstance(row, Row):
            count, unanswered = count + 1, unanswered + row.needs_response
            seen.append(digest(row.to_json()))
        elif (bad := bad + 1) <= _MAX_ERRORS_SHOWN:
            errors.append(row)
    if bad:
        more = [f"and {bad - len(errors)} more"] if bad > len(errors) else []
        report = "\n  ".join([log.count(bad, "bad row"), *errors, *more])
        if not count:
            raise InputError(report, SHAPES)
        if not skip_bad:
            raise InputError(report, f"{SHAPES}\n  correct them, or pass --bad-rows skip")
        log.notice(f"data: dropped {report}")
    if not count:
        raise InputError(f"{path} holds no rows", SHAPES)
    return Data(path, count, unanswered, seen.result())


def _parsed(path: Path) -> Iterator[Row | str]:
    """Yield each row, or a message that says what is wrong with it."""
    for where, record in read_records(path):
        if isinstance(record, Unreadable):
            yield f"{where}: {record.reason}"
            continue
        try:
            yield parse_row(record, where)
        except ValueError as error:
            yield f"{where}: {error}"
