"""Every command in the order that a user runs them, on whichever torch and transformers are here.

scripts/test-lowest runs this on the oldest releases that pyproject.toml allows.
"""

import json

import pyarrow.parquet
import pytest
import transformers
from packaging.version import Version

from tests.trainer import tiny

TRANSFORMERS = Version(transformers.__version__)


@pytest.fixture
def prompts(tmp_path):
    table = pyarrow.Table.from_pylist([{"prompt": text} for text in tiny.PROMPTS])
    pyarrow.parquet.write_table(table, path := tmp_path / "prompts.parquet")
    return path


def make_target(folder, family):
    target = tiny.make_target(folder, family, tie_word_embeddings=False)
    tiny.answer_in_ascii(target)
    return target


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_from_prompts_to_an_evaluated_drafter(tmp_path, prompts, capsys, family):
    target, responses = make_target(tmp_path / "target", family), tmp_path / "responses.jsonl"
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"target: {target}\nmax_new_tokens: 24\nlr: 1e-2\nanchors: 48\nbatches_per_step: 2\n"
        "block_size: 4\ndrafter_layers: 2\nbatch_tokens: 128\ndrafter_devices: [cpu, cpu]\n"
    )
    assert tiny.command("prepare", config=recipe, data=prompts, output=responses) == 0

    run = {"config": recipe, "data": responses, "output": tmp_path / "run"}
    assert tiny.command("train", **run, steps=10) == 0
    assert tiny.command("train", **run, steps=30, held_out_data=responses) == 0
    assert "resuming after step 10" in capsys.readouterr().err

    assert tiny.command("export", checkpoint=run["output"], output=tmp_path / "drafter") == 0
    evaluation = {"config": recipe, "data": prompts, "drafter": tmp_path / "drafter"}
    assert tiny.command("eval", "--json", **evaluation) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["lossless"], report["tokens"]) == (True, 72)
    assert report["acceptance_length"] > 1.2

    assert tiny.command("bench", "--json", config=recipe) == 0
    assert json.loads(capsys.readouterr().out)["tokens_per_s"] > 0


def test_a_hybrid_works_or_names_the_transformers_that_it_needs(job, tmp_path, prompts, capsys):
    target = make_target(tmp_path / "target", "qwen3_next")
    assert job.run(target=target) == 0

    shared = {"target": target, "data": prompts, "max_new_tokens": 8}
    for command, own, works_from in [
        ("prepare", {"output": tmp_path / "responses.jsonl"}, "5.17"),
        ("eval", {"drafter": job.output}, "5.27"),
    ]:
        code = tiny.command(command, **shared, **own)
        out, err = capsys.readouterr()
        if code:
            assert (code, f"pip install 'transformers>={works_from}'" in err) == (2, True), err
            assert Version(works_from) > TRANSFORMERS
        elif command == "eval":
            assert "lossless           yes" in out
