"""The host's half of `gpus`."""

from __future__ import annotations

from ..common import requests
from ..common.messages import GpuReport
from ..health.gpus import gpu_report
from ..launch.elsewhere import other_runs
from ..store.context import Context, handles


@handles(requests.GPUS)
def gpus(context: Context, _: None) -> GpuReport:
    report = gpu_report(context.place)
    return {**report, "others": other_runs(context, report["gpus"])}
