"""`dflashctl forward`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.cli.invocation import Invocation

if TYPE_CHECKING:
    from dflashctl.operations.forward import Forwarded

_PORTS = "A port where the job runs. LOCAL is the port here: by default the same, or 0 for any."


def forward(
    cli: Invocation,
    ports: Annotated[list[str], typer.Argument(metavar="[LOCAL:]PORT...", help=_PORTS)],
) -> None:
    """Reach a port of the host, such as TensorBoard's, at localhost, until Ctrl-C.

    It goes through the same connection as every command, so a container needs no sshd or route.
    """
    from dflashctl.views.console import notice
    from dflashctl.views.forward import forwarded

    member = cli.client.members[0]
    if cli.client.is_group:
        notice(f"a local port leads to one member: {member.name} (-H picks another)")

    def on_ready(ready: list["Forwarded"]) -> None:
        keys = {"host": member.name, "ports": ready}
        cli.show_local(ready, lambda _: forwarded(ready, member.name), lambda _: keys)
        notice("forwarding until Ctrl-C")

    member.forward(ports, on_ready=on_ready)
