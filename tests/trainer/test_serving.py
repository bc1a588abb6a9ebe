"""Real servers load an export, and need as many verifications as `eval` counts."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.trainer import taught, tiny
from tests.trainer.helpers import llama_cpp
from trainer.checkpoint.hf_format import load_drafter
from trainer.data.tokenization import Document
from trainer.target.hidden_states import Taps

# DFlash2 learns sooner.
DFLASH2 = {"method": "dflash2", "steps": 40}
WINDOW = {"sliding_window": taught.BLOCK_SIZE + 2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return taught.Models(tmp_path_factory)


@pytest.fixture
def in_eval(models, tmp_path, capsys):
    """drafter -> the verifications for each prompt. So are the two fixtures below."""

    def count(drafter, prompt):
        data = taught.rows(tmp_path / "row.jsonl", [prompt])
        places = {"target": models.target, "drafter": drafter, "data": data}
        capsys.readouterr()
        assert tiny.command("eval", "--json", **places, max_new_tokens=taught.MAX_TOKENS) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["tokens"] == taught.tokens(prompt)
        return round((result["tokens"] - 1) / result["acceptance_length"])

    return lambda drafter: [count(drafter, prompt) for prompt in taught.ANSWERS]


@pytest.fixture
def in_llama_cpp(models, tmp_path):
    return lambda drafter: taught.verifications_in_llama_cpp(models.target, drafter, tmp_path)


@pytest.fixture
def in_transformers(models):
    target = transformers.AutoModelForCausalLM.from_pretrained(models.target)
    passes = []
    target.register_forward_hook(lambda *_: passes.append(1))

    def count(assistant, prompt):
        passes.clear()
        ids = torch.tensor([taught.prompt_ids(prompt)])
        written = target.generate(
            ids,
            assistant_model=assistant,
            speculation_type="dflash",
            max_new_tokens=taught.MAX_TOKENS,
        )
        answer = tiny.tokenizer().decode(written[0, ids.shape[1] :], skip_special_tokens=True)
        assert answer == taught.ANSWERS[prompt]
        return len(passes) - 1

    return lambda drafter: [count(as_assistant(drafter), prompt) for prompt in taught.ANSWERS]


def as_assistant(folder):
    """transformers' DFlash drafter has another class, and other names for two tensors."""
    config = json.loads((folder / "config.json").read_text())
    # Its config must have a window, although no layer uses it.
    config |= config.pop("dflash_config") | {"dtype": "float32", "sliding_window": 2048}
    del config["model_type"]
    assistant = transformers.MuseGlimmerAssistantModel(
        transformers.MuseGlimmerAssistantConfig(**config)
    )
    weights = load_file(folder / "model.safetensors")
    weights["encoder.fc.weight"] = weights.pop("fc.weight")
    weights["encoder.output_norm_enc.weight"] = weights.pop("hidden_norm.weight")
    assistant.load_state_dict(weights)
    return assistant.eval()


def edited(drafter, folder, changes):
    """A copy of an export, with each of these keys changed wherever its config has it."""
    path = shutil.copytree(drafter, folder) / "config.json"
    config = json.loads(
        path.read_text(), object_hook=lambda part: {k: changes.get(k, v) for k, v in part.items()}
    )
    path.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("server", ["in_llama_cpp", "in_transformers"])
def test_a_server_agrees_with_eval_unless_the_config_is_wrong(
    server, request, models, in_eval, tmp_path
):
    drafter, in_server = models.drafter(), request.getfixturevalue(server)
    counted = in_eval(drafter)

    assert in_server(drafter) == counted
    # Some drafts were accepted and some were not, or there would be nothing to compare.
    tokens = sum(map(taught.tokens, taught.ANSWERS))
    assert tokens / taught.BLOCK_SIZE + len(counted) < sum(counted) < tokens / 2
    for key, wrong in {"rope_theta": 10.0, "mask_token_id": 50}.items():
        assert sum(in_server(edited(drafter, tmp_path / key, {key: wrong}))) > sum(counted), key


@pytest.mark.parametrize(
    ("settings", "faults"),
    [
        (DFLASH2, {"selector_top_k": 1}),
        (WINDOW, {"sliding_window": WINDOW["sliding_window"] + 1, "is_causal": True}),
    ],
    ids=["dflash2", "window"],
)
def test_llama_cpp_agrees_with_eval_on_other_drafters(
    settings, faults, models, in_eval, in_llama_cpp, tmp_path
):
    drafter = models.drafter(**settings)
    counted = in_eval(drafter)

    assert in_llama_cpp(drafter) == counted
    for key, wrong in faults.items():
        assert in_llama_cpp(edited(drafter, tmp_path / key, {key: wrong})) != counted, key


@pytest.mark.parametrize("kind", tiny.SCALED_ROPE)
def test_llama_cpp_follows_scaled_rope_unless_the_card_says_otherwise(
    kind, models, in_eval, in_llama_cpp, tmp_path
):
    published = tiny.with_rope(models.drafter(), tmp_path / "published", tiny.SCALED_ROPE[kind])
    places = {"target": models.target, "data": taught.rows(tmp_path / "rows.jsonl")}
    settings = taught.RECIPE | {"steps": 1, "lr": 1e-6, "output": tmp_path / "run"}
    assert tiny.command("train", init_from=published, **places, **settings) == 0
    drafter = tmp_path / "run/drafter"
    counted = in_eval(drafter)

    assert counted != in_eval(models.drafter())
    is_refused = "cannot use this drafter" in (drafter / "README.md").read_text()
    assert (in_llama_cpp(drafter) != counted) == is_refused


def test_the_taps_are_the_layers_that_the_export_names(models, tmp_path):
    """Neighbouring layers are so alike that the count of verifications may not tell them apart."""
    drafter = models.drafter()
    config = json.loads((drafter / "config.json").read_text())
    assert config["dflash_config"]["target_layer_ids"] == [0, 2]
    # llama.cpp counts the layers whose input it takes.
    gguf = llama_cpp.convert(drafter, tmp_path / "drafter.gguf", models.target)
    assert llama_cpp.metadata(gguf)["dflash.target_layers"] == [1, 3]

    target = transformers.AutoModelForCausalLM.from_pretrained(models.target)
    ids = torch.tensor(taught.prompt_ids("Why?"))
    states = target(ids[None], output_hidden_states=True).hidden_states
    batch = tiny.batch_of([Document(ids.int(), torch.ones(len(ids), dtype=torch.bool))])
    taps = Taps(target, load_drafter(drafter).config.target_layer_ids, tiny.CPU)(batch)
    torch.testing.assert_close(taps[: len(ids)], torch.cat([states[1][0], states[3][0]], dim=-1))
