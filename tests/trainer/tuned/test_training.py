"""Whole runs on the tuned path, against `--fast off`."""

import gc
import weakref
from functools import partial

import pytest
import torch

from tests.trainer.helpers import forked_ranks, tuned_cpu
from trainer import attention
from trainer.lm_head import FrozenHead
from trainer.training import pipeline, replica
from trainer.tuned import cross_entropy
from trainer.tuned.parts import DRAFTER_PARTS, Tuning
from trainer.utils.signals import Stopped

THREADS = {"target_devices": "cpu,cpu", "drafter_devices": "cpu,cpu,cpu"}


@pytest.fixture
def tune(monkeypatch):
    torch.compiler.reset()
    return partial(tuned_cpu.use, replace=monkeypatch.setattr)


def same_curves(job, other, rel=1e-4):
    for name in ("loss", "grad_norm", "acc"):
        assert job.column(name) == pytest.approx(job.column(name, other), rel=rel, abs=rel)


@pytest.mark.parametrize("attention_inside", ["dense", "flex"])
def test_it_trains_like_the_reference_and_compiles_only_in_the_check(
    job, tmp_path, tune, monkeypatch, request, capsys, attention_inside
):
    """Inductor makes the kernels, except with flex, for which it has no backward on a CPU."""
    job.settings |= {"held_out_rows": 2, "held_out_every": 1, "batches_per_step": 4}
    assert job.run(output=tmp_path / "off", fast="off") == 0
    if attention_inside == "flex":
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
        monkeypatch.setattr(replica, "dense", attention.flex)
    tune(backend="inductor" if attention_inside == "dense" else "aot_eager")
    warm_up = pipeline.Pipeline.warm_up

    def without_compiling(*arguments):
        request.addfinalizer(lambda: torch.compiler.set_stance("default"))
        torch.compiler.set_stance("fail_on_recompile")
        warm_up(*arguments)

    monkeypatch.setattr(pipeline.Pipeline, "warm_up", without_compiling)
    assert job.run(**THREADS) == 0
    assert "using 5 tuned parts" in capsys.readouterr().err
    same_curves(job, tmp_path / "off")
    held_out = job.column("held_out_loss", tmp_path / "off")
    assert job.column("held_out_loss") == pytest.approx(held_out, rel=1e-4)


def test_in_bfloat16_every_thread_and_the_validation_get_the_new_weights(job, tmp_path, tune):
    job.settings |= {"dtype": "bfloat16", "held_out_rows": 2, "held_out_every": 1}
    assert job.run(output=tmp_path / "off", fast="off") == 0
    tune(tuned_cpu.UNCOMPILED)
    assert job.run(**THREADS) == 0
    for name in ("loss", "held_out_loss"):
        assert job.column(name) == pytest.approx(job.column(name, tmp_path / "off"), rel=1e-2)


def test_dflash2_with_a_window_trains_like_the_reference(job, tmp_path, tune, capsys):
    job.settings |= {"method": "dflash2", "sliding_window": 6}
    job.settings |= {"held_out_rows": 2, "held_out_every": 1}
    assert job.run(output=tmp_path / "off", fast="off") == 0
    tune(tuned_cpu.CPU_PARTS & DRAFTER_PARTS)
    assert job.run(**THREADS) == 0
    assert "using 3 tuned parts" in capsys.readouterr().err
    same_curves(job, tmp_path / "off")
    for name in ("held_out_loss", "acceptance_length"):
        assert job.column(name) == pytest.approx(job.column(name, tmp_path / "off"), rel=1e-4)


def test_more_threads_than_batches(job, tmp_path, tune):
    assert job.run(output=tmp_path / "off", batches_per_step=2) == 0
    tune(tuned_cpu.UNCOMPILED)
    assert job.run(**THREADS, batches_per_step=2) == 0
    same_curves(job, tmp_path / "off")


@pytest.mark.parametrize("kind", [{}, {"method": "dflash2", "sliding_window": 6}], ids=str)
def test_a_stopped_run_resumes_to_the_same_bits(job, tmp_path, tune, monkeypatch, kind):
    tune(tuned_cpu.UNCOMPILED)
    job.settings |= THREADS | {"dtype": "bfloat16"} | kind
    assert job.run(output=tmp_path / "unbroken") == 0
    step, steps = pipeline.Pipeline.step, []

    def stopping(self):
        steps.append(step(self))
        if len(steps) == 3:
            raise Stopped(15)
        return steps[-1]

    monkeypatch.setattr(pipeline.Pipeline, "step", stopping)
    assert (job.run(), job.run()) == (143, 0)
    assert job.weights() == job.weights(tmp_path / "unbroken")


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_train_like_one_process(job, tmp_path, sharded):
    job.settings["batches_per_step"] = 4
    assert job.run(output=tmp_path / "off") == 0
    tuned = dict.fromkeys((0, 1), partial(tuned_cpu.use, tuned_cpu.UNCOMPILED))
    ranks = [{"drafter_devices": "cpu,cpu"}, {}]
    logs = forked_ranks.train(job, ranks, faults=tuned, shard_optimizer=sharded)
    assert all("using 2 tuned parts" in log for log in logs)
    same_curves(job, tmp_path / "off")


def test_a_finished_run_frees_its_gradients(job, tune, monkeypatch):
    """The hooks that watch them are held by autograd's C++ nodes."""
    tune(tuned_cpu.UNCOMPILED)
    gradients, main_grads = [], replica.main_grads

    def noting(drafter):
        gradients.extend(map(weakref.ref, main_grads(drafter).values()))
        return main_grads(drafter)

    monkeypatch.setattr(replica, "main_grads", noting)
    assert job.run(steps=1) == 0
    gc.collect()
    assert {gradient() is None for gradient in gradients} == {True}


def test_the_fused_cross_entropy_on_chunks_that_overlap(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_MAX_ROWS", 8)
    torch.compiler.reset()
    draws = torch.Generator().manual_seed(0)
    head, hidden = torch.randn(5, 6, generator=draws), torch.randn(23, 6, generator=draws)
    hidden[0] *= 300  # The label's probability underflows.
    labels, results = torch.randint(5, (23,), generator=draws), []
    for kind in (FrozenHead, partial(cross_entropy.FusedHead, tuning=Tuning(backend="eager"))):
        gradient = torch.empty_like(hidden)
        results.append((*kind(head, head).score(hidden, labels, gradient), gradient))
    torch.testing.assert_close(*results)
    assert (
        len(torch._dynamo.eval_frame._debug_get_cache_entry_list(cross_entropy._cross_entropy)) == 1
    )
