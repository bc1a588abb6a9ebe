import json
import shutil

import pytest
import torch

from tests.trainer import tiny
from trainer.checkpoint.hf_format import load_drafter
from trainer.data.rows import parse_row
from trainer.target import kv_cache
from trainer.target.loading import Target
from trainer.target.speculative import speculate
from trainer.training.validation import acceptance_lengths


def prompts_for(target):
    return [target.prompt_ids(parse_row({"prompt": text}, "")) for text in tiny.PROMPTS]


def uncached(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def check_lossless(made):
    target, drafter = Target(str(made.target), torch.float32), load_drafter(made.drafter)
    gains = []
    for prompt in prompts_for(target):
        decoded = speculate(target.model, drafter, prompt, [], 30)
        assert decoded.tokens == uncached(target.model, prompt, 30)
        gains += decoded.gains
    assert set(gains) > {1, 4}


def evaluate(made, capsys, *switches, **changes):
    settings = {"target": made.target, "drafter": made.drafter, "data": made.data}
    capsys.readouterr()
    code = tiny.command("eval", *switches, **settings | {"max_new_tokens": 24} | changes)
    return code, *capsys.readouterr()


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_next", "qwen3_5"])
def test_decoding_is_lossless(trained, family):
    check_lossless(trained(family))


def test_a_stop_token_inside_an_accepted_block_ends_the_response(trained):
    made = trained("llama")
    target, drafter = Target(str(made.target), torch.float32), load_drafter(made.drafter)
    prompt = prompts_for(target)[0]
    whole = uncached(target.model, prompt, 20)
    for stop in set(whole):
        decoded = speculate(target.model, drafter, prompt, [stop], 20)
        assert decoded.tokens == whole[: whole.index(stop) + 1]
        assert sum(decoded.gains) == len(decoded.tokens) - 1


def test_eval_reports_what_training_measured(trained, capsys):
    made = trained("llama")
    code, out, _ = evaluate(made, capsys, "--json", drafter=made.job.output)
    report = json.loads(out)
    assert (code, report["lossless"], report["prompts"], report["tokens"]) == (0, True, 3, 72)
    assert report["speedup"] == report["tokens_per_s"] / report["plain_tokens_per_s"]
    assert report["acceptance_length"] > 1.5
    # They differ by the export's rounding, and by the shortened block at the length limit.
    measured = tiny.read_jsonl(made.job.output / "metrics.jsonl")[-1]["acceptance_length"]
    assert report["acceptance_length"] == pytest.approx(measured, rel=0.1)
    assert f"acceptance length  {report['acceptance_length']:.2f}," in evaluate(made, capsys)[1]


def test_an_untrained_drafter_gains_nothing(trained, tmp_path, capsys):
    made = trained("llama")
    assert made.job.run(output=tmp_path, steps=1, lr=1e-9, max_new_tokens=4) == 0
    report = json.loads(evaluate(made, capsys, "--json", drafter=tmp_path)[1])
    assert report["lossless"]
    assert report["acceptance_length"] < 1.1


def test_output_that_differs_is_reported(trained, monkeypatch, capsys):
    made = trained("llama")
    monkeypatch.setattr(kv_cache.Cache, "forget", lambda *_: None)
    _, out, err = evaluate(made, capsys, "--json")
    report = json.loads(out)
    assert report["lossless"] is False
    assert f"the output for {report['differing'][0]} is not the target's own" in err


def test_walking_the_anchors_worked_by_hand():
    # Two responses: tokens 3 to 9, and 12 to 14.
    accepted = {3: 1, 4: 3, 5: 0, 6: 1, 7: 0, 8: 1, 12: 0, 13: 1}
    assert list(acceptance_lengths(accepted)) == [[2, 1, 2, 1], [1, 1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 8}, "tensor layers.0.self_attn.k_norm.weight is missing, unexpected or"),
        ({"num_target_layers": 30}, "its target has depth 30, not 6"),
        ({"layer_types": ["sliding_attention"] * 2}, "it has sliding-window layers"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "its rope_type is yarn"),
        ({"dflash_config": {}}, "config.json lacks 'target_layer_ids'"),
        ({"architectures": ["LlamaForCausalLM"]}, "its architectures is ['LlamaForCausalLM']"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(trained, tmp_path, capsys, changes, message):
    made = trained("llama")
    config = shutil.copytree(made.drafter, tmp_path / "d") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes), encoding="utf-8-sig")
    code, out, err = evaluate(made, capsys, drafter=config.parent)
    assert (code, out) == (2, "")
    assert message in err


def test_bench_reports_a_step_and_writes_nothing(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shape = {"batch_tokens": 64, "anchors": 8, "batches_per_step": 2, "target_devices": "cpu"}
    assert tiny.command("bench", "--json", target=llama, **shape) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tokens_per_s"] * report["step_s"] == pytest.approx(128)
    assert list(report["peak_memory_mib"]) == ["cpu"]
    assert not list(tmp_path.iterdir())
    assert tiny.command("bench", target=llama, **shape) == 0
    assert "MiB on cpu" in capsys.readouterr().out
