"""The two output streams. Text from users and hosts is never read as markup or control codes."""

import json
import logging
import shutil
import sys
from collections.abc import Container, Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from dflashctl.agent.common.errors import DflashctlError
from dflashctl.agent.common.text import strip_controls

# Tables in a pipe are not squeezed into a terminal's width.
_PIPE_WIDTH = 200


def _console(stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else max(_PIPE_WIDTH, shutil.get_terminal_size().columns)
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


out, err = _console(stderr=False), _console(stderr=True)


def plain(text: str, style: str = "") -> Text:
    return Text(strip_controls(text).replace("\r", ""), style)


def show(renderable: RenderableType, console: Console = out) -> None:
    """Print a view. The terminal wraps plain text itself, so that commands can be copied."""
    console.print(renderable, soft_wrap=isinstance(renderable, Text | Segments))


def first_lines(lines: Sequence[str], limit: int, indent: str = "  ") -> list[Text]:
    """Return the first `limit` lines, and one more that counts the rest."""
    rest = [Text(f"{indent}and {len(lines) - limit:,} more", "dim")] if len(lines) > limit else []
    return [*(plain(indent + line) for line in lines[:limit]), *rest]


def labels(names: Sequence[str]) -> dict[str, str]:
    """Return a prefix of equal width, such as `a  | `, for each member of a group."""
    return {name: f"{plain(name).plain:{max(map(len, names))}} | " for name in names}


def notice(text: str) -> None:
    show(plain(text, "dim"), err)


def show_tail(lines: Sequence[str]) -> None:
    if lines:
        notice("the log ends with:")
        show(plain("\n".join(f"  {line}" for line in lines)), err)


def show_json(data: Mapping[str, object]) -> None:
    print(json.dumps(data), flush=True)


def show_error(error: DflashctlError, member: str = "") -> None:
    message = (f"{member}: {error.message}" if member else error.message).replace("\n", "\n  ")
    text = Text.assemble(("error: ", "bold red"), plain(message))
    for line in error.hint.splitlines():
        text.append_text(plain(f"\n  {line}"))
    show(text, err)


def can_prompt() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def show_remote_commands() -> None:
    """Turn on -v, which prints the log of remote commands as notices."""
    logger = logging.getLogger("dflashctl")
    logger.handlers = [_Notices()]
    logger.setLevel(logging.DEBUG)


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
