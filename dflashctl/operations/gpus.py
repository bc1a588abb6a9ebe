"""`gpus`: the host's cards."""

from dflashctl.agent.common.messages import GpuReport
from dflashctl.host.connection import Host


def gpus(host: Host) -> GpuReport:
    report: GpuReport = host.request("gpus", None)
    return report
