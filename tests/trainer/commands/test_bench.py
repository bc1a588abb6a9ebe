import json
from dataclasses import replace
from itertools import accumulate, islice

import pytest
import torch

from tests.trainer import tiny
from trainer.commands.bench import Benchmark, random_documents, time_steps
from trainer.config.settings import Settings
from trainer.data.packing import batches
from trainer.training.flops import FlopCount
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.timing import Times


def plan_of(tokens):
    return Plan.of(
        Settings(
            batch_tokens=tokens, anchors=8, block_size=8, batches_per_step=2, target_devices=["cpu"]
        )
    )


def test_bench_reports_a_step_and_writes_nothing(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shape = {"batch_tokens": 64, "anchors": 8, "batches_per_step": 2, "target_devices": "cpu"}
    assert tiny.command("bench", "--json", target=llama, **shape) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["tflop_per_s"] > 0, report["mfu"]) == (True, None)
    assert list(report["peak_memory_mib"]) == ["cpu"]
    assert not list(tmp_path.iterdir())
    assert tiny.command("bench", target=llama, **shape) == 0
    out = capsys.readouterr().out
    assert ("MiB on cpu" in out, " TFLOP/s\n" in out, "exchange" in out) == (True, True, False)


def test_the_rates_are_those_of_all_timed_steps(llama, monkeypatch):
    (target, drafter), plan = tiny.target_and_drafter(llama), plan_of(200)
    # Each step reads the clock twice. The timed ones take 15 s.
    readings = accumulate(x for seconds in (50, 40, 1, 2, 2, 3, 7) for x in (0, seconds))
    monkeypatch.setattr(Pipeline, "clock", lambda _: Times(next(readings), 0, 0, 0))
    result = time_steps(target.model, drafter, plan)
    # After the warm-up's batch, and two untimed steps.
    timed = list(islice(batches(random_documents(drafter, plan), plan.shape, 0, 0), 5, 15))
    tokens = [batch.tokens for batch in timed]
    assert len(set(tokens)) > 1
    assert result.step_s == 2
    assert (result.tokens_per_s, result.fill) == (sum(tokens) / 15, sum(tokens) / 2000)
    assert (
        result.tflop_per_s == sum(map(FlopCount(target.model, drafter.config), timed)) / 15 / 1e12
    )


@pytest.mark.parametrize(
    ("tokens", "context", "lengths"),
    [
        (3072, 40960, (200, 2300)),
        (8192, 40960, (200, 2300)),
        (1024, 40960, (66, 766)),
        (3072, 1024, (66, 766)),
        (2, 40960, (2, 2)),
    ],
)
def test_documents_have_real_lengths_and_a_prompt(llama, tokens, context, lengths):
    _, drafter = tiny.target_and_drafter(llama)
    drafter.config = replace(drafter.config, max_position_embeddings=context)
    documents = random_documents(drafter, plan_of(tokens))
    found = [len(document.ids) for document in documents]
    assert (min(found), max(found)) == pytest.approx(lengths, rel=0.05)
    for document, n in zip(documents, found, strict=True):
        assert torch.equal(document.supervised.nonzero()[:, 0], torch.arange(n // 4, n))


def test_the_summary_of_a_run_on_gpus():
    result = Benchmark(1.5, 0, 0.25, 0.125, 16000, {"cuda:0": 9}, None, 580.24, 0.5867, 0.991)
    assert replace(result, exchange_s=0.2).summary() == (
        "step         1.500 s, 16000 tokens per second\n"
        "useful work  580.2 TFLOP/s, 58.7% of the GPUs' bf16 peak\n"
        "batches      99.1% full\n"
        "waiting      targets 0.250 s, drafters 0.125 s\n"
        "exchange     0.200 s of copies between drafters\n"
        "peak memory  9 MiB on cuda:0"
    )
