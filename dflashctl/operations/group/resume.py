"""`resume` on a group: launch again, on all members, each launch that any member has lost."""

from collections.abc import Sequence

from dflashctl.agent.common import requests
from dflashctl.agent.common.requests import ResumeResult
from dflashctl.host.connection import Host
from dflashctl.operations.group.launch import launch_group
from dflashctl.operations.group.members import everywhere
from dflashctl.operations.resume import repeating
from dflashctl.operations.stop import stop

_UNTOUCHED = "nothing was resumed"


def resume_group(hosts: Sequence[Host], patterns: list[str]) -> ResumeResult:
    answers = everywhere(hosts, lambda h: h.request(requests.LOST_LAUNCHES, patterns), _UNTOUCHED)
    lost = {
        host: [member["launch"] for spec in specs if (member := spec.get("member"))]
        for host, specs in zip(hosts, answers, strict=True)
    }
    # Members that went down later have lost a later part of the same queue.
    in_turn = sorted(lost.values(), key=len, reverse=True)
    launches = list(dict.fromkeys(launch for some in in_turn for launch in some))

    def stop_the_rest(host: Host) -> None:
        """End the parts that a member which stayed up still runs or holds in its queue."""
        for launch in reversed(launches):
            if launch not in lost[host]:
                stop(host, {"launch": launch})

    everywhere(hosts, stop_the_rest, _UNTOUCHED)
    resumed = [launch_group(hosts, repeating(launch))["status"] for launch in launches]
    return {"resumed": resumed, "not_resumed": [], "older": []}
