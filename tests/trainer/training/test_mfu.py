"""The share of the GPUs' peak. Without a GPU, the tests give torch the GPUs' names."""

from types import SimpleNamespace

import pytest
import torch

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks
from tests.unit.agent.logs.progress.formats import tracked
from tests.unit.agent.logs.progress.test_progress import stated
from trainer.data.packing import Shape
from trainer.distributed.collectives import Ranks
from trainer.loss import Weighting
from trainer.training import mfu
from trainer.training.flops import FlopCount
from trainer.training.plan import Plan
from trainer.training.replica import Replica
from trainer.utils import log

GPUS = ["NVIDIA H100 80GB HBM3"] * 2 + ["NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"]


@pytest.fixture
def plan_on(monkeypatch):
    def properties(device):
        return SimpleNamespace(name=GPUS[device.index], uuid=f"gpu-{device.index}")

    def plan(names, dtype=torch.bfloat16):
        target, *drafters = map(torch.device, names.split())
        return Plan([target], drafters, dtype, Shape(8, 2, 2), 4, Weighting())

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return plan


@pytest.mark.parametrize(
    ("devices", "dtype", "peak"),
    [
        ("cuda:0 cuda:0 cuda:0", torch.bfloat16, 989),
        ("cuda:0 cuda:1 cuda:2", torch.bfloat16, 989 + 989 + 756),
        ("cuda:0 cuda:3", torch.bfloat16, None),
        ("cuda:0 cuda:1", torch.float32, None),
        ("cpu cuda:0", torch.bfloat16, None),
        ("cpu cpu", torch.bfloat16, None),
    ],
)
def test_the_peak_is_that_of_the_distinct_gpus_and_never_a_guess(plan_on, devices, dtype, peak):
    assert mfu.peak_tflops(plan_on(devices, dtype), Ranks()) == peak


def test_a_gpu_that_two_ranks_share_counts_once(plan_on, monkeypatch):
    ranks, other = Ranks(), {"gpu-1": GPUS[1], "elsewhere": "NVIDIA L40S"}
    monkeypatch.setattr(ranks, "gather", lambda own, _: [own, other])
    assert mfu.peak_tflops(plan_on("cuda:0 cuda:1"), ranks) == 989 + 989 + 362


def flops_of_steps(job, output=None):
    columns = (job.column(name, output) for name in ("tflop_per_s", "step_s"))
    return [rate * seconds * 1e12 for rate, seconds in zip(*columns, strict=True)]


def test_a_step_reports_the_flops_of_its_own_batches(job, llama, monkeypatch, capsys):
    target, drafter = tiny.target_and_drafter(llama, block_size=4)
    count, trained, backpropagate = (
        FlopCount(target.model, drafter.config),
        [],
        Replica.backpropagate,
    )

    def noted(self, batch, *rest):
        trained.append(count(batch))
        return backpropagate(self, batch, *rest)

    monkeypatch.setattr(Replica, "backpropagate", noted)
    monkeypatch.setattr(mfu, "peak_tflops", lambda *_: 1e-3)
    assert job.run(steps=4) == 0
    assert flops_of_steps(job) == pytest.approx(
        torch.tensor(trained[-12:]).view(4, 3).sum(1).tolist()
    )
    shares = job.column("mfu")
    assert shares == pytest.approx([rate / 1e-3 for rate in job.column("tflop_per_s")])
    assert capsys.readouterr().out.endswith(f" mfu={shares[-1]:.3f}\n")


def test_ranks_report_the_flops_of_all(job, tmp_path):
    forked_ranks.train(job, [{}, {}], node_size=2, steps=2)
    assert job.run(steps=2, output=tmp_path / "alone") == 0
    assert flops_of_steps(job) == pytest.approx(flops_of_steps(job, tmp_path / "alone"))
    assert job.column("mfu") == [None, None]


@pytest.mark.parametrize(
    ("on_gpu", "share", "ending", "metrics"),
    [
        (False, None, "", {}),
        (True, None, " TFLOP/s=580.2", {"TFLOP/s": 580.2}),
        (True, 0.5867, " TFLOP/s=580.2 mfu=0.587", {"TFLOP/s": 580.2, "mfu": 0.587}),
    ],
)
def test_dflashctl_reads_the_progress_line(capsys, on_gpu, share, ending, metrics):
    record = {"step": 12, "loss": 5.1234, "acc": 0.123, "lr": 6e-4, "tokens_per_s": 1234}
    log.progress(record | {"tflop_per_s": 580.24, "mfu": share}, 400, on_gpu=on_gpu)
    line = capsys.readouterr().out
    assert line == f"step=12/400 loss=5.1234 acc=0.123 lr=6.0e-04 tok/s=1234{ending}\n"
    assert stated(line) == (12, 400, 5.1234, 1234)
    earlier = {"loss": 5.1234, "acc": 0.123, "lr": 6e-4, "tok/s": 1234}
    assert tracked(line).metrics == earlier | metrics
