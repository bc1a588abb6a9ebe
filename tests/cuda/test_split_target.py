"""A small target that is split over GPUs, and a large one that is refused."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.cuda.observed import UNCOMPILED, observe, small_job
from tests.cuda.test_layouts import assert_sound, between_gpus
from tests.mock_cuda import counters, races
from tests.trainer import tiny
from trainer.devices import choose_groups
from trainer.distributed.routes import Copy, Route
from trainer.target.hidden_states import Recorder, Taps
from trainer.target.kv_cache import Cache
from trainer.target.random_model import random_model, shrunk
from trainer.target.split import place_for_decoding
from trainer.tuned.parts import Part

pytestmark = pytest.mark.xdist_group("rtx6000")

GPUS = (torch.device("cuda:1"), torch.device("cuda:2"))


@pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
def test_two_threads_train_through_one_split_target_on_tested_routes(staged):
    tuning = replace(UNCOMPILED, parts=UNCOMPILED.parts | {Part.TARGET_LAYERS}, backend="eager")
    job = small_job("cuda:0+cuda:1,cuda:0+cuda:1", "cuda:2", tuning)
    job.change_plan(staged_routes=frozenset(job.plan.gpu_pairs if staged else ()))
    run = observe(job)
    assert_sound(run)
    assert between_gpus(run) == (set() if staged else {(0, 1), (1, 2)})
    assert between_gpus(run) <= {(a.index, b.index) for a, b in job.plan.gpu_pairs}
    assert all(x <= limit for x, limit in zip(run.run_gib, run.warm_up_gib, strict=True))


def decode_a_block(model):
    cache, recorder = Cache(model.model), Recorder(model.model.layers, (0, 2))
    ids = torch.ones(2, 12, dtype=torch.long, device=model.device)
    counters.take()
    with races.watching():
        cache.extend(ids)
        cache.keep_rows(ids[:1, 0])
        cache.enable_rewind(4)
        logits = model.lm_head(cache.extend(ids[:1, :4]))
        cache.rewind(2)
        assert logits.device == recorder.take().device == GPUS[0]
    return counters.take()


@pytest.mark.parametrize("fault", [None, "a broken route", "no wait"])
def test_decoding_crosses_gpus_only_on_routes_that_deliver(monkeypatch, fault):
    monkeypatch.setattr(Route, "delivers", lambda route: route._staged or fault != "a broken route")
    # Beside so small a model, an earlier test's cuBLAS workspace would decide the split.
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    if fault == "no wait":
        monkeypatch.setattr(Copy, "wait", lambda copy: copy.tensor)
    model = random_model(shrunk(transformers.Gemma3TextConfig()), torch.bfloat16)
    model = place_for_decoding(model, *choose_groups(["cuda:1+cuda:2"]))
    assert {weight.device for weight in model.model.layers.parameters()} == set(GPUS)
    counts = decode_a_block(model)
    assert bool(counts.races) == (fault == "no wait")
    assert not counts.wrong_gpu
    assert ((1, 2) in counts.copies) == ((2, 1) in counts.copies) == (fault != "a broken route")


def test_a_gpu_that_holds_the_drafter_already_gets_fewer_layers_for_decoding(monkeypatch):
    monkeypatch.setattr(Route, "delivers", lambda _: True)
    model = random_model(shrunk(transformers.Gemma3TextConfig()), torch.bfloat16)
    drafter = torch.empty(2**30, dtype=torch.uint8, device=GPUS[0])
    layers = place_for_decoding(model, GPUS).model.layers
    assert drafter.device not in {weight.device for weight in layers.parameters()}


def test_gpt_oss_gets_flash_attention_with_its_sinks():
    config = shrunk(transformers.GptOssConfig())
    model = random_model(config, torch.bfloat16)
    for layer in model.model.layers:
        layer.mlp.forward = lambda x: (x, None)  # The mock has no values to choose experts by.
    taps = Taps(model, (0, 1), GPUS, UNCOMPILED)(tiny.batch_of(tiny.documents()))
    assert (taps.shape, taps.device) == ((40, 2 * config.hidden_size), GPUS[1])
    assert any("flash_fwd" in name for name in counters.take().kernels)


def test_a_target_that_is_larger_than_the_gpu_is_refused_with_a_split(tmp_path, capsys):
    transformers.GptOssConfig(quantization_config={"quant_method": "mxfp4"}).save_pretrained(
        tmp_path
    )
    tiny.tokenizer().save_pretrained(tmp_path)
    assert tiny.command("bench", target=tmp_path) == 2
    said = capsys.readouterr().err
    assert "takes 204.6 GiB in bfloat16 (expanded from mxfp4), but cuda:0 has " in said
    assert "such GPUs with --target-devices cuda:0+cuda:1+cuda:2" in said
