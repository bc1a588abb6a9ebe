"""The ports that `forward` has opened."""

from rich.text import Text

from dflashctl.operations.forward import Forwarded
from dflashctl.views.console import plain


def forwarded(ports: list[Forwarded], host: str) -> Text:
    return Text("\n").join(
        Text.assemble(
            (f"http://localhost:{one['local']}", "bold"),
            plain(f" leads to port {one['port']} of {host}"),
            ("" if one["listening"] else ", where nothing listens yet", "yellow"),
        )
        for one in ports
    )
