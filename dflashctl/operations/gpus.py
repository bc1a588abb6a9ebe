"""`gpus`: the host's cards."""

from dflashctl.agent.errors import HostError
from dflashctl.agent.messages import GpuReport
from dflashctl.host.connection import Host


def gpus(host: Host) -> GpuReport:
    report: GpuReport = host.request("gpus", None)
    return report


def gpus_or_warning(host: Host) -> GpuReport:
    """For beside a run's verdict, which a broken driver must not hide."""
    try:
        return gpus(host)
    except HostError as error:
        return {"gpus": [], "warnings": [f"{error.message}; {error.hint}"]}
