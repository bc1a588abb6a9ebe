"""`pull` from a group: each member's files into a folder of its name."""

from collections.abc import Sequence
from dataclasses import replace

from dflashctl.host.connection import Host
from dflashctl.operations import pull as single
from dflashctl.operations.group.members import each, results, with_members
from dflashctl.operations.pull import OnProgress, Pulled, PullOptions


def pull_group(hosts: Sequence[Host], options: PullOptions, on_progress: OnProgress) -> Pulled:
    """Pull from every member. A path need only exist on one, such as a model from rank 0."""
    listings = each(hosts, lambda host: single.list_outputs(host, options))
    found = [one.result for one in listings if one.result] or results(listings)
    tag = found[0]["tag"]
    if len({one["tag"] for one in found}) > 1:
        return pull_group(hosts, replace(options, tag=tag), on_progress)
    if len(found) == len(hosts):
        nowhere = set.intersection(*(set(one["unmatched"]) for one in found))
        single.require_matches(tag, sorted(nowhere))
    folder = single.folder_for(hosts[0], options, tag)
    listed = dict(zip(hosts, listings, strict=True))

    def fetch(host: Host) -> Pulled:
        outputs, error = listed[host].result, listed[host].error
        if not outputs:
            assert error
            raise error
        own = folder / host.config.name.replace("/", "_").replace("..", "__")
        return single.fetch(host, outputs, own, on_progress)

    answers = each(hosts, fetch)
    done = dict(zip(hosts, results(answers, "the other members' files are here"), strict=True))
    combined: Pulled = {
        "tag": tag,
        "to": str(folder),
        "fetched": [f"{h.config.name}/{path}" for h in hosts for path in done[h]["fetched"]],
        "skipped": [f"{h.config.name}/{path}" for h in hosts for path in done[h]["skipped"]],
        "kept": [path for one in done.values() for path in one["kept"]],
        "missed": [
            {**one, "path": f"{h.config.name}/{one['path']}"}
            for h in hosts
            for one in done[h]["missed"]
        ],
        "bytes_received": sum(one["bytes_received"] for one in done.values()),
    }
    return single.complete(with_members(combined, hosts, list(done.values())))
