"""Model FLOPs utilization (MFU): a step's useful FLOPs per second, over the peak of its GPUs."""

from collections import deque
from collections.abc import Iterator

import torch

from trainer.data.packing import Batch
from trainer.distributed.collectives import Ranks
from trainer.training.flops import FlopCount
from trainer.training.plan import Plan

# NVIDIA's figures for bf16 with fp32 accumulation, without sparsity. A name must match whole, since
# a MIG slice, a laptop's GPU and an export model have longer names and lower peaks.
PEAK_TFLOPS = {
    "NVIDIA A100-PCIE-40GB": 312.0,
    "NVIDIA A100-SXM4-40GB": 312.0,
    "NVIDIA A100 80GB PCIe": 312.0,
    "NVIDIA A100-SXM4-80GB": 312.0,
    "NVIDIA H100 PCIe": 756.0,
    "NVIDIA H100 NVL": 835.0,
    "NVIDIA H100 80GB HBM3": 989.0,
    "NVIDIA H200 NVL": 835.0,
    "NVIDIA H200": 989.0,
    "NVIDIA B200": 2250.0,
    "NVIDIA GB200": 2500.0,
    "NVIDIA L40S": 362.0,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5090": 209.5,
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": 438.9,
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": 500.0,
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": 503.8,
}


def peak_tflops(plan: Plan, ranks: Ranks) -> float | None:
    """The summed peak of the distinct GPUs of all ranks, or None if any device's is unknown."""
    own = {"cpu": "cpu"} if any(device.type != "cuda" for device in plan.devices) else {}
    for gpu in (torch.cuda.get_device_properties(d) for d in plan.devices if d.type == "cuda"):
        own[str(gpu.uuid)] = gpu.name
    gathered = ranks.gather(own, "listing the GPUs")
    names = {uuid: name for theirs in gathered for uuid, name in theirs.items()}.values()
    if plan.dtype != torch.bfloat16 or any(name not in PEAK_TFLOPS for name in names):
        return None
    return sum(PEAK_TFLOPS[name] for name in names)


class FlopMeter:
    """Counts batches as they enter the pipeline, which is some time before their step."""

    def __init__(self, count: FlopCount, plan: Plan, ranks: Ranks) -> None:
        self._count, self._per_step = count, plan.own_batches
        self._peak = peak_tflops(plan, ranks)
        self._counted: deque[int] = deque()

    def counting(self, stream: Iterator[Batch]) -> Iterator[Batch]:
        for batch in stream:
            self._counted.append(self._count(batch))
            yield batch

    def take_step(self) -> int:
        """Return this rank's FLOPs in the step that just ended. Call it once after each step."""
        return sum(self._counted.popleft() for _ in range(self._per_step))

    def rates(self, flops: float, seconds: float) -> tuple[float, float | None]:
        """The FLOPs of all ranks in some time -> TFLOP per second, and their share of the peak."""
        tflop_per_s = flops / seconds / 1e12
        return tflop_per_s, tflop_per_s / self._peak if self._peak else None
