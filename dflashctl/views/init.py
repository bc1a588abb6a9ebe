"""What `init` finds on a host, and what it wrote."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from dflashctl.agent.common.text import count
from dflashctl.host.proxmox.node import Container
from dflashctl.host.shell.pythons import Python
from dflashctl.operations.init import Initialized
from dflashctl.views.console import plain


def containers(found: Sequence[Container]) -> Table:
    return _table([(str(one["id"]), one["name"], one["status"]) for one in found])


def pythons(found: Sequence[Python], new: str | None) -> Table:
    rows = [
        (
            python["path"],
            f"Python {python['version'] or '3'}",
            f"torch {python['torch']}" if python["torch"] else "no torch",
        )
        for python in found
    ]
    rows += [(new, "new", "`dflashctl setup` makes it")] if new else []
    return _table([(str(number), *row) for number, row in enumerate(rows, 1)])


def initialized(result: Initialized) -> Text:
    code = [name for name in result["written"] if name.startswith("trainer/")]
    names = [f"trainer/ ({count(len(code), 'file')})"] if code else []
    names += [name for name in result["written"] if name not in code]
    rows = [plain(f"wrote {name}", "green") for name in names] or [Text("everything is up to date")]
    rows += [plain(f"kept the old one as {name}") for name in result["saved"]]
    rows += [plain(f"note: {note}", "yellow") for note in result["notes"]]
    if result["next"]:
        rows += [Text("next:"), *(plain(f"  {command}") for command in result["next"])]
    return Text("\n").join(rows)


def _table(rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for _ in rows[0] if rows else ():
        table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    return table
