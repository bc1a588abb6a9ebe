"""A file of responses that a later run can continue.

Line n of the file answers request n. It carries a hash of the request and of all else that decides
the response, so that a rerun can tell its own lines from any others.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.data.rows import Row, parse_row
from trainer.utils.errors import InputError, writing
from trainer.utils.files import digest

Keyed = tuple[str, Row]
"""A request's hash, with the request or with the row that answers it."""

_LINE_PREFIX = b'{"request": "'


class ForeignLine(InputError):
    """The file holds a line that this command would not have written."""


def unanswered(
    path: Path, rows: Iterable[Row], asked: Sequence[Any]
) -> tuple[int, Iterator[Keyed]]:
    """Count the rows that `path` answers, and return the rest. Drops a partial last line.

    `asked` lists what a response depends on, besides its row.
    """
    done, requests = 0, ((digest([row.to_json(), *asked]), row) for row in rows)
    if not path.exists():
        return done, requests
    advice = f"choose another --output, or remove {path} to have it written again"
    with path.open("r+b") as file:
        for key, request in requests:
            line, opening = file.readline(), _LINE_PREFIX + key.encode()
            if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                file.truncate(file.tell() - len(line))
                return done, itertools.chain([(key, request)], requests)
            done += 1
            if not line.startswith(opening):
                raise ForeignLine(
                    f"{path}:{done} is not the answer to {request.where} for this target, "
                    "--max-new-tokens, --thinking, --temperature and --seed, "
                    "or only one of the two runs has an --endpoint",
                    advice,
                )
            try:
                parse_row(json.loads(line), request.where)
            except ValueError as error:
                raise InputError(f"{path}:{done}: {error}", advice) from None
    return done, requests


def append(path: Path, answers: Iterable[Keyed]) -> None:
    """Add lines to the file, and return once they are on the disk."""
    with writing(path, "the same command continues it"), path.open("ab") as file:
        for key, row in answers:
            file.write(json.dumps({"request": key, **row.to_json()}).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
