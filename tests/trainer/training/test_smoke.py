"""`train --smoke`, on targets that have a published model's config and no weights."""

import re
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks
from trainer import model
from trainer.checkpoint.replication import claimed
from trainer.config.recipe import read_recipe
from trainer.distributed.collectives import Ranks
from trainer.training import smoke
from trainer.training.pipeline import Pipeline
from trainer.training.replica import Replica
from trainer.tuned import cross_entropy

RECIPES = sorted((tiny.ROOT / "examples").glob("*.yaml"))
GPU = {"target_devices": "cuda:0"}


class Smoke(tiny.Job):
    def arguments(self, **changes):
        return [*super().arguments(**changes), "--smoke"]


def without_weights(folder, family):
    """transformers' default shapes have billions of weights, and Qwen's vocabulary."""
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    torch.compiler.reset()
    return without_weights(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture
def job(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return Smoke(qwen, tiny.write_rows(tmp_path / "rows.jsonl", tiny.PAIRS), tmp_path / "out")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_runs_on_its_own_threads_and_writes_nothing(
    job, recipe, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    trained, backpropagate = set(), Replica.backpropagate

    def noted(*arguments):
        trained.add(threading.current_thread().name)
        return backpropagate(*arguments)

    monkeypatch.setattr(Replica, "backpropagate", noted)
    own = {name: job.settings[name] for name in ("target", "data")}
    extra = {"held_out_rows": 2, "token_cache": "cache", "batch_tokens": 128}
    assert tiny.command("train", "--smoke", config=recipe, **own, **extra) == 0

    out, err = capsys.readouterr()
    steps = re.findall(r"^step=(\d)/3 loss=\d\.\d+ acc=\S+ lr=\S+ tok/s=\d+$", out, re.MULTILINE)
    assert steps == ["1", "2", "3"]
    assert "held-out: loss" in err
    devices = read_recipe(recipe)["drafter_devices"]
    assert trained - {"MainThread"} == {f"drafter-{n}" for n in range(len(devices))}
    assert ("using 5 tuned parts" in err) == (devices[0] != "cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_each_family_is_shrunk_with_all_its_kinds_of_layers(job, family, tmp_path, monkeypatch):
    built, build = [], smoke.random_model
    monkeypatch.setattr(smoke, "random_model", lambda *a: built.append(build(*a)) or built[0])
    assert job.run(target=without_weights(tmp_path / family, family)) == 0

    tapped = built[0].model.layers[:-1]
    assert sum(weight.numel() for weight in built[0].parameters()) < 1e6
    assert any(hasattr(layer, "self_attn") for layer in tapped)
    is_hybrid = family.startswith(("qwen3_next", "qwen3_5"))
    assert any(hasattr(layer, "linear_attn") for layer in tapped) == is_hybrid
    assert hasattr(tapped[0].mlp, "experts") == family.endswith(("moe", "next"))


def test_a_hybrid_that_has_lost_its_gpu_does_not_see_the_cuda_kernels(job, tmp_path, monkeypatch):
    (tmp_path / "fla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found, build = [], smoke.random_model
    monkeypatch.setattr(
        smoke, "random_model", lambda *a: found.append(find_spec("fla")) or build(*a)
    )
    assert job.run(**GPU, fast="off") == 0
    assert found == [None]
    assert find_spec("fla")


def test_it_says_what_it_shrank_and_keeps_a_row_whose_response_comes_late(job, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "x" * 2000, "response": "yes"}])
    big = {"batch_tokens": 3072, "anchors": 512, "batches_per_step": 8}
    assert job.run(**GPU, **big, data=data, fast="off") == 0
    assert (
        "  target_devices: cpu in place of cuda:0\n"
        "  drafter_devices: cpu in place of cuda:0\n"
        "  batches_per_step: 2 in place of 8\n"
        "  batch_tokens: 1024 in place of 3072\n"
        "  anchors: 64 in place of 512\n"
    ) in capsys.readouterr().err


def test_it_leaves_alone_the_folder_of_a_run_that_is_training(job):
    with claimed(job.output, Ranks()):
        (job.output / "metrics.jsonl").write_text("the old run's\n")
        before = job.files()
        assert job.run() == 0
        assert job.files() == before


def test_it_reads_only_the_first_rows_and_generates_no_response(job, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "many.jsonl", [*[{"prompt": "Why?"}] * 300, "a bad row"])
    assert job.run(data=data, held_out_rows=280) == 0
    assert "data: 256 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "rows", "message"),
    [
        ({"target_layer_ids": "1,31"}, tiny.PAIRS, "layer 31 of"),
        ({"mask_token_id": 151936}, tiny.PAIRS, "outside the target's 151936 tokens"),
        ({"held_out_rows": 9}, tiny.PAIRS, "leaves none to train on"),
        ({"batch_tokens": 8}, tiny.PAIRS, "nothing to train on"),
        ({"held_out_data": "/no/such.jsonl"}, tiny.PAIRS, "cannot read /no/such.jsonl"),
        ({}, [{"promt": "Why?"}], "rows.jsonl:1: no messages"),
        ({"mask_token_id": 3}, [{"text": "a <|reserved|> b"}], "rows.jsonl:1: this row holds"),
    ],
)
def test_it_refuses_the_settings_and_rows_that_a_run_would(job, changes, rows, message, capsys):
    tiny.write_rows(Path(job.settings["data"]), rows)
    assert job.run(**changes) == 2
    assert message in capsys.readouterr().err


def test_it_fails_on_a_fault_that_only_one_thread_has(job, monkeypatch, capsys):
    forward = model.MLP.forward

    def faulty(self, x):
        assert threading.current_thread().name != "drafter-2", "planted"
        return forward(self, x)

    monkeypatch.setattr(model.MLP, "forward", faulty)
    assert job.run(drafter_devices="cpu,cpu") == 0
    assert job.run(drafter_devices="cpu,cpu,cpu") == 1
    assert "Exception in thread drafter-2:" in capsys.readouterr().err


def test_it_fails_on_a_compile_after_the_warm_up(job, monkeypatch, capsys):
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    backpropagate = Replica.backpropagate

    def without_padding(self, batch, taps, weighting):
        compiled(taps[: batch.tokens])
        return backpropagate(self, batch, taps, weighting)

    monkeypatch.setattr(Replica, "backpropagate", without_padding)
    assert job.run() == 1
    assert "Detected recompile" in capsys.readouterr().err


def test_it_fails_on_a_loss_that_is_not_finite(job, monkeypatch, capsys):
    monkeypatch.setattr(model.MLP, "forward", lambda self, x, f=model.MLP.forward: f(self, x) / 0)
    assert job.run() == 1
    assert "the loss of step 1 is nan" in capsys.readouterr().err


def test_a_tuned_part_that_falls_back_is_only_a_warning(job, monkeypatch, capsys):
    def broken(logits, labels):
        raise RuntimeError("planted")

    monkeypatch.setattr(cross_entropy, "_cross_entropy", broken)
    assert job.run(**GPU, block_size=16, anchors=16) == 0
    assert "reference code in place of the fused cross-entropy" in capsys.readouterr().err


def deadlock():
    smoke._STEP_SECONDS = 0.5
    Pipeline._run_target = lambda *_: threading.Event().wait()


def test_it_fails_on_a_thread_that_hangs_and_shows_where(job):
    (ending,) = forked_ranks.run(job, [{}], faults={0: deadlock})
    assert ending.code == 1
    assert "in _take_steps" in ending.log


def test_ranks_run_it_together(job):
    logs = forked_ranks.train(job, [{}, {}], node_size=2, shard_optimizer=True, batches_per_step=64)
    assert "batches_per_step: 4 in place of 64" in logs[0]
    assert "step=3/3" in logs[0]
    assert not job.output.exists()
