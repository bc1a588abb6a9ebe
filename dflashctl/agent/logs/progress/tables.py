"""Read tables: columns under a header, and rows of one name and one value."""

from __future__ import annotations

import re
from collections.abc import Sequence

from . import names
from .reading import Reading

_MAX_COLUMNS = 32
_ROW = re.compile(r"\|( +)([A-Za-z][\w/. -]{0,62}?) *\| *([-+.\w]*) *\|\s*$")
_WIDE = re.compile(r"\s*[|,\t│]\s*|\s{2,}")
_CELL = re.compile(r"[-+]?(?:\d[\d.:/]*(?:e[-+]?\d+)?[A-Za-z%]{0,2}|nan|inf)|-|No log", re.I)
_HEADER = re.compile(r"[\s|│]*(?:epoch|step|iter(?:ation)?|itn?|update|batch)s?\b[^=:]*$", re.I)
_NUMERIC = re.compile(r"[\s|│]*\d[^\s|,]*[\s|,│]+[-\dni]")


def name_and_value(line: str) -> tuple[str, str, bool] | None:
    """Split `| name | 1.5 |`. The last item says whether the name is indented under a heading."""
    row = _ROW.search(line) if line.count("|") == 3 else None
    return (row[2], row[3], len(row[1]) > 1) if row else None


def table_line(line: str) -> Reading | None:
    """Read a header whose first column is a counter, or a row that holds only numbers."""
    if _NUMERIC.match(line):
        cells = _split(line.rstrip(": "), re.compile(r"[\s|,│]+(?!log)"))
        if len(cells) <= _MAX_COLUMNS and all(map(_CELL.fullmatch, cells)):
            return Reading(cells=cells)
    elif _HEADER.match(line):
        columns = _split(line, _WIDE)
        columns = columns if len(columns) > 1 else tuple(line.split())
        named = all(column[0].isalpha() and len(column) < 32 for column in columns)
        loss = any(names.loss_rank(column) or column == "total" for column in columns)
        if named and loss and len(columns) <= _MAX_COLUMNS and not re.search(r" \d", line):
            return Reading(columns=columns)
    return None


def as_text(columns: Sequence[str], cells: tuple[str, ...]) -> str:
    """Write a row as `name=value` pairs. A row that does not fit the header gives nothing."""
    if len(columns) != len(cells):
        columns = " ".join(columns).split()  # some names were only one space apart
    if len(columns) != len(cells):
        return ""
    named = ("total_loss" if column == "total" else column for column in columns)
    return ", ".join(f"{name}={cell}" for name, cell in zip(named, cells))


def _split(line: str, separator: re.Pattern[str]) -> tuple[str, ...]:
    return tuple(filter(None, separator.split(line.strip())))
