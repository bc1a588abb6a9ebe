"""`push` to a group: the same files to every member, at once."""

from collections.abc import Sequence

from dflashctl.host.connection import Host
from dflashctl.operations import push as single
from dflashctl.operations.group.members import everywhere, with_members
from dflashctl.operations.pull import OnProgress
from dflashctl.operations.push import Pushed, PushOptions


def push_group(hosts: Sequence[Host], options: PushOptions, on_progress: OnProgress) -> Pushed:
    """Members that share a folder take turns, and the later ones find the files there."""
    sources = single.find_sources(options, hosts[0].notice)
    done = everywhere(
        hosts,
        lambda host: single.send(host, sources, options, on_progress),
        "any other member has the files",
    )
    named = [(host.config.name, one) for host, one in zip(hosts, done, strict=True)]
    combined: Pushed = {
        **done[0],
        "sent": [f"{name}/{path}" for name, one in named for path in one["sent"]],
        "skipped": [f"{name}/{path}" for name, one in named for path in one["skipped"]],
        "replaced": [f"{name}/{path}" for name, one in named for path in one["replaced"]],
        "missed": [
            {**missed, "path": f"{name}/{missed['path']}"}
            for name, one in named
            for missed in one["missed"]
        ],
        "bytes_sent": sum(one["bytes_sent"] for one in done),
    }
    return single.complete(with_members(combined, hosts, done))
