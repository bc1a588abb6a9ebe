"""The one look of a table."""

from collections.abc import Container, Iterable

from rich import box
from rich.table import Table


def table(headings: Iterable[str], figures: Container[str], folding: Container[str]) -> Table:
    rows = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        rows.add_column(
            heading,
            justify="right" if heading in figures else "left",
            no_wrap=heading not in folding,
            overflow="fold",
        )
    return rows
