"""Each family through every command, and the test that an unknown family must pass first."""

import json

import pytest
import torch
import transformers

from tests.trainer import tiny
from tests.trainer.target.test_speculative import uncached
from trainer.config.settings import Settings
from trainer.data.rows import parse_row
from trainer.target import kv_cache
from trainer.target.drafter_config import drafter_config
from trainer.target.generation import generate
from trainer.target.hidden_states import Taps
from trainer.target.loading import Target
from trainer.utils.errors import InputError

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 500.0, "original_max_position_embeddings": 32}
CASES = {
    **{family: (family, {}) for family in ("qwen2", "mistral", "phi3", "gemma3", "gpt_oss")},
    "gemma3_text": ("gemma3_text", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "unknown": ("olmo2", {}),
}


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    family, changes = CASES[request.param]
    made = tmp_path_factory.mktemp(request.param)
    return tiny.make_target(made, family, tie_word_embeddings=family == "gemma3", **changes)


def as_published(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_taps_are_the_models_own(folder):
    documents = tiny.documents()
    taps = Taps(Target(str(folder), torch.float32).model, (1, 4), tiny.CPU)
    own = as_published(folder)
    alone = [own(d.ids[None], output_hidden_states=True).hidden_states for d in documents]
    expected = torch.cat([torch.cat([states[2], states[5]], dim=-1)[0] for states in alone])
    packed = taps(tiny.batch_of(documents))[: len(expected)]
    torch.testing.assert_close(packed, expected, rtol=1e-3, atol=1e-3)


def test_packed_taps_equal_the_hidden_states_of_each_document_alone(folder):
    assert_taps_are_the_models_own(folder)


def test_a_padded_batch_decodes_past_the_window_as_the_model_does(folder):
    prompts, own = [[5, 6, 7], list(range(20, 31))], as_published(folder)
    written = generate(Target(str(folder), torch.float32).model, prompts, [], 8)
    assert written == [uncached(own, prompt, 8) for prompt in prompts]


def test_every_command_runs(folder, tmp_path, capsys):
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in tiny.PROMPTS])
    decoding = {"target": folder, "data": prompts, "max_new_tokens": 10, "target_devices": "cpu"}
    job = tiny.Job(folder, tmp_path / "answered.jsonl", tmp_path / "out")
    small = {"batches_per_step": 1, "drafter_layers": 1, "batch_tokens": 64, "anchors": 4}
    assert tiny.command("prepare", **decoding, output=job.settings["data"]) == 0
    assert tiny.main([*job.arguments(**small), "--smoke"]) == 0
    assert job.run(**small, steps=2) == 0
    assert tiny.command("bench", target=folder, target_devices="cpu", **small) == 0
    capsys.readouterr()
    assert tiny.command("eval", "--json", **decoding, drafter=job.output, max_rows=1) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["lossless"]
    assert result["slot_acceptance"][-1] < 1, "no draft was rejected, so nothing was rewound"


def test_gemmas_drafter_has_the_rope_base_of_full_attention_and_no_vision_tower_is_kept(tmp_path):
    target = Target(str(tiny.make_target(tmp_path, "gemma3")), torch.float32)
    assert drafter_config(target, Settings()).rope_theta == 500.0
    assert not [name for name, _ in target.model.named_parameters() if "vision" in name]
    assert target.model.lm_head.weight is target.model.get_input_embeddings().weight


def test_a_token_without_an_embedding_is_read_as_text(tmp_path):
    """As Gemma 3 1B's image token is."""
    words = tiny.tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<image>"]})
    words.save_pretrained(tiny.make_target(tmp_path, "gemma3_text"))
    target = Target(str(tmp_path), torch.float32)
    ids = target.prompt_ids(parse_row({"prompt": "an <image>"}, ""))
    assert max(ids) < target.config.vocab_size == len(words) - 1
    assert "user\nan <image><|im_end|>" in target.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("phi3", {}, 64),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}, 256),
    ],
)
def test_a_long_document_does_not_change_the_rope_of_its_batch(tmp_path, family, changes, context):
    target = Target(str(tiny.make_target(tmp_path, family, **changes)), torch.float32)
    assert target.context == context
    taps, (short, long) = Taps(target.model, (4,), tiny.CPU), tiny.documents("x" * 20, "x" * 300)
    alone, beside = (taps(tiny.batch_of(x, tokens=320))[:20] for x in ([short], [short, long]))
    torch.testing.assert_close(beside, alone, rtol=1e-3, atol=1e-3)


def with_config(folder, family, **changes):
    """transformers' own sizes for the family, and no weights."""
    transformers.AutoConfig.for_model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gemma2", "gemma4_text", "mistral3"])
def test_an_unknown_family_passes_and_trains(job, tmp_path, family):
    arguments = job.arguments(target=with_config(tmp_path / "t", family), batches_per_step=1)
    assert tiny.main([*arguments, "--smoke"]) == 0


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("t5", {}, "cannot build it as a causal language model"),
        ("mamba", {}, "no attention layers in `model.layers`"),
        ("gpt2", {}, "no attention layers in `model.layers`"),
        ("lfm2", {"full_attn_idxs": [2], "block_ff_dim": 64}, "packed documents stay apart"),
        ("phi", {}, "the weights of its head alone give its choice of token"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "the test that"),
        ("falcon_h1", {"mamba_d_state": 4, "mamba_chunk_size": 8}, "is hidden_states[i+1]"),
    ],
)
def test_an_unsuitable_family_is_refused_without_its_weights(
    job, tmp_path, capsys, family, changes, reason
):
    assert job.run(target=with_config(tmp_path / "t", family, **changes)) == 2
    said = capsys.readouterr().err
    assert f"is a {family} model, which cannot be a target" in said
    assert reason in said


def test_a_cache_that_keeps_rejected_drafts_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache.Cache, "rewind", lambda *_: None)
    with pytest.raises(InputError, match="fails the test that a rewound cache gives the same"):
        Target(str(with_config(tmp_path, "olmo2")), torch.float32)


def test_a_target_that_caps_its_logits_is_not_sampled(tmp_path, capsys):
    target = tiny.make_target(tmp_path / "t", "gemma2")
    assert_taps_are_the_models_own(target)
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "Why?"}])
    flags = {"target": target, "data": data, "output": tmp_path / "r.jsonl", "max_new_tokens": 2}
    for command in (["prepare"], ["train"], ["train", "--smoke"]):
        capsys.readouterr()
        assert tiny.command(*command, **flags | {"output": tmp_path / "out"}, temperature=1) == 2
        said = capsys.readouterr().err
        assert "scales or caps the logits" in said
        assert "loading" not in said
    assert tiny.command("prepare", **flags) == 0
