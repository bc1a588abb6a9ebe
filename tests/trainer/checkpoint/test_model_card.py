"""The card's commands suit the drafter, and are only for servers that can use it."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.trainer import tiny
from tests.trainer.helpers import llama_cpp
from trainer.checkpoint import servers, storage
from trainer.checkpoint.model_card import model_card


def commands(card):
    """The server's name -> its commands."""
    blocks = re.findall(
        r"^With ([\w.]+)[^\n]*\n\n(`+)sh\n(.*?)\n\2$", card, re.MULTILINE | re.DOTALL
    )
    return {name: list(map(shlex.split, lines.splitlines())) for name, _, lines in blocks}


def options(words):
    return dict(zip(words[::2], words[1::2], strict=True))


@pytest.fixture(scope="module")
def card_of(llama, tmp_path_factory):
    """Parts of the record of a real run -> the card with these changed."""
    folder = tmp_path_factory.mktemp("card")
    job = tiny.Job(llama, tiny.write_rows(folder / "rows.jsonl", tiny.PAIRS), folder / "out")
    assert job.run(steps=1) == 0
    record = storage.latest(job.output).record

    def card(**parts):
        changed = {name: getattr(record, name) | values for name, values in parts.items()}
        return model_card(replace(record, **changed), Path("drafter"))

    return card


def test_the_card_serves_the_drafter_whatever_its_path(job, llama, tmp_path):
    output = tmp_path / "it's $(a) ```run"
    assert job.run(output=output, held_out_rows=2) == 0
    card, drafter = (output / "drafter/README.md").read_text(), str(output / "drafter")
    (vllm,), (sglang,), (_, convert, serve) = commands(card).values()
    assert "````sh" in card
    assert vllm[:-1] == ["vllm", "serve", str(llama), "--speculative-config"]
    assert json.loads(vllm[-1]) == {
        "method": "dflash",
        "model": drafter,
        "num_speculative_tokens": 3,
    }
    assert options(sglang[3:]) == {
        "--model-path": str(llama),
        "--speculative-algorithm": "DFLASH",
        "--speculative-draft-model-path": drafter,
        "--speculative-num-draft-tokens": "4",
    }
    assert drafter in convert
    assert options(serve[1:]) == {
        "--model": "target.gguf",
        "--model-draft": "drafter.gguf",
        "--spec-type": "draft-dflash",
        "--spec-draft-n-max": "3",
    }
    measured = tiny.read_jsonl(output / "metrics.jsonl")[-1]["acceptance_length"]
    assert f"on held-out rows was {measured:.2f}" in card
    assert "base_model" not in card


def test_a_target_on_the_hub_is_the_base_model_and_is_downloaded_for_the_converter(card_of):
    card = card_of(target={"name": "Qwen/Qwen3-8B"})
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "Qwen/Qwen3-8B"
    download, target, drafter, _ = commands(card)["llama.cpp"]
    assert download[:-1] == ["hf", "download", "Qwen/Qwen3-8B", "--local-dir"]
    assert download[-1] in target
    assert download[-1] == drafter[drafter.index("--target-model-dir") + 1]


def test_a_target_in_the_home_folder_needs_no_shell_to_expand_it(card_of):
    (vllm,) = commands(card_of(target={"name": "~/my model"}))["vLLM"]
    assert vllm[2] == str(Path.home() / "my model")


@pytest.mark.parametrize(("thinking", "switch"), [(False, "off"), (True, "on")])
def test_every_server_thinks_as_the_training_did(card_of, thinking, switch):
    (vllm,), (sglang,), (*_, llama) = commands(card_of(settings={"thinking": thinking})).values()
    for command in (vllm, sglang):
        template = options(command[3:])["--default-chat-template-kwargs"]
        assert json.loads(template) == {"enable_thinking": thinking}
    assert options(llama[1:])["--reasoning"] == switch


def test_a_target_whose_rope_changes_is_served_with_the_context_that_was_trained(
    job, card_of, tmp_path
):
    assert job.run(target=tiny.make_target(tmp_path / "target", "phi3"), steps=1) == 0
    (vllm,), (sglang,) = commands((job.output / "drafter/README.md").read_text()).values()
    assert options(vllm[3:])["--max-model-len"] == options(sglang[3:])["--context-length"] == "64"
    *_, llama = commands(card_of(target={"context": 64}))["llama.cpp"]
    assert options(llama[1:])["--ctx-size"] == "64"


def test_the_card_names_the_method_the_window_and_the_start(card_of):
    shape = {"selector_rank": 8, "sliding_window": 64, "sliding_layers": [0, 1]}
    card = card_of(drafter=shape, settings={"init_from": "z-lab/Qwen3-8B-DFlash-b16"})
    for fact in ("# A DFlash2 drafter", "the last 64 positions", "\nz-lab/Qwen3-8B-DFlash-b16\n"):
        assert fact in card
        assert fact not in card_of()


@pytest.mark.parametrize(
    ("changes", "usable", "reason"),
    [
        ({"target": {"family": "qwen2"}}, ["vLLM"], "layer outputs"),
        ({"target": {"family": "gemma3_text"}}, [], "can use this drafter: none"),
        ({"target": {"family": "olmo2"}}, ["vLLM", "SGLang", "llama.cpp"], "not known"),
        ({"drafter": {"selector_top_k": 16}}, ["vLLM", "SGLang"], "272 or more"),
    ],
)
def test_a_server_that_cannot_work_gets_a_reason_and_no_command(card_of, changes, usable, reason):
    card = card_of(**changes)
    assert list(commands(card)) == usable
    assert reason in card


def test_train_names_the_servers_first_and_export_knows_them_without_the_target(
    job, tmp_path, capsys
):
    target = tiny.make_target(tmp_path / "target", "qwen3_moe")
    assert job.run(target=target, steps=1) == 0
    notices = capsys.readouterr().err
    assert notices.index(f"{servers.LLAMA_CPP} cannot use") < notices.index("schedule:")

    shutil.rmtree(target)
    assert tiny.command("export", checkpoint=job.output, output=tmp_path / "export") == 0
    assert list(commands((tmp_path / "export/README.md").read_text())) == ["vLLM", "SGLang"]


def test_a_checkpoint_that_names_no_family_still_gets_every_command(tmp_path):
    old = tiny.ROOT / "tests/trainer/format-1"
    checkpoint = max(old.rglob("checkpoint.json")).parent
    assert tiny.command("export", checkpoint=checkpoint, output=tmp_path) == 0
    card = (tmp_path / "README.md").read_text()
    assert list(commands(card)) == ["vLLM", "SGLang", "llama.cpp"]
    assert "not known" in card


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "qwen3_next", "gpt_oss"])
def test_llama_cpp_drafts_with_what_the_cards_commands_convert(family, job, tmp_path, monkeypatch):
    target = tiny.make_target(tmp_path / "target", family, tie_word_embeddings=False)
    tiny.answer_in_ascii(target)
    assert job.run(target=target, steps=1) == 0
    *conversions, serve = commands((job.output / "drafter/README.md").read_text())["llama.cpp"]

    monkeypatch.chdir(tmp_path)
    for _python, _converter, *arguments in conversions:
        llama_cpp.run_converter(arguments)
    model, drafter, _, drafts = options(serve[1:]).values()
    with llama_cpp.serve(model, drafter, int(drafts)) as server:
        assert server.chat("Why?", 12)["timings"]["draft_n"] > 0


def test_a_qwen3_moe_drafter_converts_only_beside_a_dense_model_with_its_tokenizer(job, tmp_path):
    """If the first conversion starts to work, correct servers.py and docs/trainer/serving.md."""
    target = tiny.make_target(tmp_path / "target", "qwen3_moe", tie_word_embeddings=False)
    tiny.answer_in_ascii(target)
    assert job.run(target=target, steps=1) == 0
    export, drafter = job.output / "drafter", tmp_path / "drafter.gguf"
    with pytest.raises(TypeError, match="super"):
        llama_cpp.convert(export, drafter, target)

    llama_cpp.convert(export, drafter, tiny.make_target(tmp_path / "dense", "qwen3"))
    with llama_cpp.serve(llama_cpp.convert(target, tmp_path / "target.gguf"), drafter, 3) as server:
        assert server.chat("Why?", 12)["timings"]["draft_n"] > 0


def test_the_table_of_servers_has_every_family_that_the_tests_train():
    assert {family.removesuffix("_text") for family in tiny.FAMILIES} == set(servers.FAMILIES)


def test_the_family_is_that_of_the_whole_model_which_a_server_loads(job, tmp_path):
    assert job.run(target=tiny.make_target(tmp_path / "target", "gemma3"), steps=1) == 0
    assert storage.latest(job.output).record.target["family"] == "gemma3"
