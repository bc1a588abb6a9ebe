import pytest
import torch
import transformers

from tests.trainer import tiny
from trainer.cli import main
from trainer.target import response_workers

PROMPTS = [{"prompt": "x" * n + "?"} for n in (1, 9, 4, 14, 2)]


@pytest.fixture
def run(llama, tmp_path):
    def run(rows=PROMPTS, **changes):
        settings = {
            "target": llama,
            "data": tiny.write_rows(tmp_path / "in.jsonl", rows),
            "output": tmp_path / "out.jsonl",
            "max_new_tokens": 10,
            "prepare_batch_size": 2,
            "target_devices": "cpu",
        }
        return main(["prepare", *tiny.flags(settings | changes)])

    return run


@pytest.fixture
def asked(monkeypatch):
    """The size of each batch that the target answers."""
    sizes, generate = [], response_workers.generate

    def counted(model, prompts, *rest):
        sizes.append(len(prompts))
        return generate(model, prompts, *rest)

    monkeypatch.setattr(response_workers, "generate", counted)
    return sizes


def greedy(model, prompt, count):
    text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    ids = tiny.tokenizer().encode(text)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-count:]


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5_text"])
def test_responses_are_greedy_and_end_at_any_stop_token(run, tmp_path, monkeypatch, family):
    monkeypatch.setattr("trainer.target.kv_cache._SPARE_TOKENS", 3)
    target = tiny.make_target(tmp_path / "t", family, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(target)
    continuations = [greedy(model, row["prompt"], 10) for row in PROMPTS]
    stops = [2, continuations[0][5]]
    transformers.GenerationConfig(
        do_sample=True, temperature=5.0, repetition_penalty=9.0, eos_token_id=stops
    ).save_pretrained(target)

    assert run(target=target, target_devices="cpu,cpu", prepare_batch_size=4) == 0

    expected = []
    for ids in continuations:
        end = next((n for n, token in enumerate(ids) if token in stops), None)
        expected.append((tiny.tokenizer().decode(ids[:end]), "length" if end is None else None))
    written = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert [(r["messages"][-1]["content"], r.get("finish_reason")) for r in written] == expected
    assert {reason for _, reason in expected} == {"length", None}


def test_responses_are_rewritten_and_texts_copied(run, tmp_path, capsys):
    twice = {"response": [{"role": "assistant", "content": text} for text in ("old", "older")]}
    rows = [PROMPTS[0], PROMPTS[0] | twice, {"text": "plain"}, {"prompt": "x" * 300}]
    assert run(rows) == 0
    new, rewritten, text, too_long = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert rewritten == new
    assert (text["text"], too_long["messages"][-1]["content"]) == ("plain", "")
    err = capsys.readouterr().err
    assert "rewrites 1 last response" in err
    assert "in.jsonl:4 fills the target's context" in err


def test_long_prompts_go_in_smaller_batches(run, asked, monkeypatch):
    monkeypatch.setattr(response_workers, "_TYPICAL_PROMPT_TOKENS", 40)
    assert run([*PROMPTS, {"prompt": "x" * 200}, {"prompt": "x" * 55}], prepare_batch_size=4) == 0
    assert asked == [1, 2, 4]


@pytest.mark.parametrize("torn", [0, 5, 60])
def test_a_rerun_answers_only_what_is_missing(run, tmp_path, asked, torn):
    assert run() == 0
    path = tmp_path / "out.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:2]) + lines[2][:torn])
    assert run() == 0
    assert path.read_bytes() == b"".join(lines)
    assert asked == [2, 2, 1, 2, 1]


def test_a_file_of_other_content_is_never_touched(run, tmp_path, capsys):
    path = tmp_path / "out.jsonl"
    assert run() == 0
    for content, changes in [
        (path.read_bytes(), {"max_new_tokens": 11}),
        (path.read_bytes(), {"rows": PROMPTS[::-1]}),
        (path.read_bytes(), {"target": tiny.make_target(tmp_path / "t", seed=1)}),
        (path.read_bytes(), {"thinking": "false"}),
        (b'{"text": "mine"}', {}),
    ]:
        path.write_bytes(content)
        assert run(**changes) == 2
        assert f"{path}:1 is not the answer to" in capsys.readouterr().err
        assert path.read_bytes() == content


def test_an_output_that_would_spoil_the_data_or_mislead_is_refused(run, tmp_path, capsys):
    for changes, message in [
        ({"output": tmp_path / "in.jsonl"}, "is the data file itself"),
        ({"data": tmp_path}, "would become a shard"),
        ({"output": tmp_path / "out.parquet"}, "writes plain JSONL"),
    ]:
        assert run(**changes) == 2
        assert message in capsys.readouterr().err


def test_a_failing_worker_ends_the_command(run, monkeypatch, capsys):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(response_workers, "generate", out_of_memory)
    assert run() == 1
    assert "Exception in thread target-0:\nTraceback" in capsys.readouterr().err


def test_train_has_the_target_answer_open_prompts_once(job, tmp_path, asked, capsys):
    data = tiny.write_rows(tmp_path / "mixed.jsonl", [*tiny.PAIRS[:2], *PROMPTS[:3]])
    for steps in (1, 2):
        assert job.run(data=data, steps=steps, max_new_tokens=10) == 0
        assert "data: 5 rows" in capsys.readouterr().err
    assert asked == [3]
    answers = tiny.read_jsonl(job.output / "responses.jsonl")
    assert [{"prompt": row["messages"][0]["content"]} for row in answers] == PROMPTS[:3]


@pytest.mark.parametrize("folder", ["out/smollm2", "out/qwen3-0.6b"])
def test_a_recipes_run_folder_is_not_taken_for_the_file_to_write(job, tmp_path, capsys, folder):
    (recipe := tmp_path / "r.yaml").write_text(f"output: {tmp_path / folder}\nmax_new_tokens: 4")
    inputs = {"config": recipe, "target": job.settings["target"], "data": job.settings["data"]}
    assert tiny.command("prepare", **inputs) == 2
    assert "pass --output" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_recipe_may_name_the_file_to_write(job, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text(f"output: {tmp_path}/a.JSONL\nmax_new_tokens: 4")
    inputs = {"config": recipe, "target": job.settings["target"], "data": job.settings["data"]}
    assert tiny.command("prepare", **inputs) == 0
    assert len(tiny.read_jsonl(tmp_path / "a.JSONL")) == len(tiny.PAIRS)


def test_train_says_that_it_does_not_ask_the_endpoint_of_its_recipe(job, tmp_path, capsys):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("endpoint: http://127.0.0.1:9/v1\nmax_new_tokens: 4\n")
    assert job.run(config=recipe) == 0
    assert "only `prepare`" not in capsys.readouterr().err
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    assert job.run(config=recipe, data=prompts, output=tmp_path / "other", held_out_rows=1) == 0
    assert capsys.readouterr().err.count("only `prepare` asks http://127.0.0.1:9/v1") == 1
