import copy
import shutil

import pytest
import torch

from tests.trainer import tiny
from trainer.optimizer import Muon, Optimizer, Schedule


def test_the_rate_rises_then_follows_a_cosine():
    rates = [Schedule(9, 2.0, 0.2).rate(step) for step in range(1, 10)]
    assert rates[:2] == [1.0, 2.0]
    assert rates[5] == pytest.approx(1.0)
    assert rates[1:] == sorted(rates[1:], reverse=True)
    assert 0 < rates[-1] < 0.1


def test_muon_takes_the_linear_layers_and_adamw_the_rest(llama):
    drafter = tiny.target_and_drafter(llama, method="dflash2")[1]
    optimizer = Optimizer(drafter, kind="muon")
    by_muon = {key.rpartition(".")[0] for key in optimizer.tensors() if "momentum" in key}
    linear = (name for name, part in drafter.named_modules() if isinstance(part, torch.nn.Linear))
    assert by_muon == {f"{name}.weight" for name in linear}

    before = copy.deepcopy(drafter.state_dict())
    draws = torch.Generator().manual_seed(0)
    for weight in drafter.parameters():
        weight.grad = torch.randn(weight.shape, generator=draws)
    optimizer.step(0.01)
    moved = {name: before[name] - weight for name, weight in drafter.state_dict().items()}
    # AdamW's first step moves each number by the rate. Muon's has about equal singular values.
    codebook = moved["candidate_selector.successor_codebook"]
    assert codebook.abs().median() == pytest.approx(0.01, rel=1e-3)
    singular = torch.linalg.svdvals(moved["fc.weight"] - 0.001 * before["fc.weight"])
    assert singular.tolist() == pytest.approx([0.01 * 0.2 * 64**0.5] * 32, rel=0.35)


def test_a_run_with_muon_resumes_exactly_and_only_with_muon(job, tmp_path, capsys):
    whole = tmp_path / "whole"
    assert job.run(optimizer="muon", output=whole, checkpoint_every=3) == 0
    shutil.copytree(whole, job.output)
    shutil.rmtree(job.output / "checkpoints/step-00000006")
    assert job.run() == 2
    assert "optimizer: was muon, now adamw" in capsys.readouterr().err
    assert job.run(optimizer="muon") == 0
    assert job.weights() == job.weights(whole)
    assert b"momentum_buffer" in job.weights()[1]


def test_muon_is_not_sharded(job, capsys):
    assert job.run(optimizer="muon", shard_optimizer=True) == 2
    assert "set --shard-optimizer false" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 0.05)])
@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_muon_moves_a_matrix_as_torchs_muon_does(shape, dtype, tolerance):
    """torch's always multiplies in bfloat16."""
    draws = torch.Generator().manual_seed(0)
    first = torch.randn(shape, generator=draws)
    ours, theirs = first.clone(), first.clone()
    optimizers = [
        Muon([ours], dtype),
        torch.optim.Muon([theirs], weight_decay=0.1, momentum=0.95, adjust_lr_fn="match_rms_adamw"),
    ]
    for rate in (0.1, 0.3, 0.2):
        ours.grad = theirs.grad = torch.randn(shape, generator=draws)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    assert (ours - theirs).norm() <= tolerance * (theirs - first).norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_muon_multiplies_in_the_precision_of_the_run(job, monkeypatch, dtype):
    """Without instructions for it, a product in bfloat16 takes up to 60 times as long."""
    seen, addmm = set(), torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *a, **k: seen.add(a[0].dtype) or addmm(*a, **k))
    assert job.run(optimizer="muon", dtype=dtype, steps=1) == 0
    assert seen == {getattr(torch, dtype)}
