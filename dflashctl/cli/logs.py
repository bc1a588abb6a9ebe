"""`dflashctl logs`."""

import sys
from contextlib import ExitStack

from dflashctl.cli.invocation import Invocation
from dflashctl.cli.options import RunOption, TagOption


def logs(cli: Invocation, tag: TagOption = None, run: RunOption = None) -> None:
    """Print a run's whole log, for a pipe or a file."""
    from dflashctl.agent.common.text import clean_bytes
    from dflashctl.views.streams import Labelled, OwnStreams

    if cli.as_json:
        cli.show(cli.client.logs(tag, run=run), str)
        return
    on_terminal = sys.stdout.isatty()
    streams = {
        host: Labelled(label) if label else OwnStreams(tty=False)
        for host, label in cli.labels.items()
    }

    def write(host: str, data: bytes) -> None:
        streams[host].write(1, clean_bytes(data).encode() if on_terminal else data)

    with ExitStack() as stack:
        for stream in streams.values():
            stream.begin(stack, lambda _: None)
        cli.client.logs(tag, run=run, on_bytes=write)
