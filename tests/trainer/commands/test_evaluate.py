import json
import shutil

import pytest

from tests.trainer import tiny
from trainer.target import kv_cache


def evaluate(made, capsys, *switches, **changes):
    settings = {"target": made.target, "drafter": made.drafter, "data": made.data}
    capsys.readouterr()
    code = tiny.command("eval", *switches, **settings | {"max_new_tokens": 24} | changes)
    return code, *capsys.readouterr()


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
    monkeypatch.setattr(kv_cache.Cache, "rewind", lambda *_: None)
    _, out, err = evaluate(made, capsys, "--json")
    report = json.loads(out)
    assert report["lossless"] is False
    assert f"the output for {report['differing'][0]} differs from the target's own" in err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 8}, "tensor layers.0.self_attn.k_norm.weight is missing, unexpected or"),
        ({"num_target_layers": 30}, "its target has depth 30, not 6"),
        ({"layer_types": ["sliding_attention"] * 2}, "need use_sliding_window: true"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "its rope_type is dynamic"),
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
