"""DFlash2 and window layers beside the code of dflash and speculators, and through each command."""

import importlib
import importlib.util
import json
import shutil
import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tests.trainer import tiny
from tests.trainer.checkpoint.test_resume import FORMAT_1
from tests.trainer.helpers import forked_ranks, plain_loss
from tests.trainer.target.test_speculative import prompts_for
from trainer.checkpoint import storage
from trainer.checkpoint.hf_format import load_drafter, read_served_config, served_config
from trainer.lm_head import FrozenHead
from trainer.loss import Weighting
from trainer.model import Drafter
from trainer.target.loading import Target
from trainer.target.proposer import Proposer
from trainer.target.speculative import speculate

BOTH = {"method": "dflash2", "sliding_window": 9}
SIZES = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 90}
KINDS = {
    "dflash2": SIZES,
    "window": {"sliding_window": 9, "sliding_layers": (0, 1)},
    "causal": {"is_causal": True},
    "causal where it slides": {"sliding_window": 8, "sliding_layers": (0,), "is_causal": None},
    "everything": SIZES
    | {"conv_kernel_size": 3, "sliding_window": 9, "sliding_layers": (1,), "is_causal": True},
}


@pytest.fixture
def speculators(need, monkeypatch):
    """Its loss and its selector, without the `__init__` files that import all its dependencies."""
    spec = importlib.util.find_spec("speculators")
    need(not spec and "it needs speculators, which scripts/test installs")
    for folder in ("", "/models", "/models/dflash", "/models/dflash2", "/models/dspark"):
        package = ModuleType("speculators" + folder.replace("/", "."))
        package.__path__ = [spec.submodule_search_locations[0] + folder]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    names = {"metrics": "metrics", "model": "model_definitions"}
    load = lambda name: importlib.import_module(f"speculators.models.dflash2.{name}")  # noqa: E731
    return SimpleNamespace(**{key: load(name) for key, name in names.items()})


def random_drafter(folder, kind):
    """The tiny target, and a drafter none of whose weights is at its start."""
    target, plain = tiny.target_and_drafter(folder)
    draws = torch.Generator().manual_seed(0)
    drafter = Drafter(replace(plain.config, **KINDS[kind]), draws)
    for weight in drafter.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=draws)
    return target, drafter


def saved(drafter, folder):
    stored = {k: v for k, v in served_config(drafter.config).items() if v is not None}
    (folder / "config.json").write_text(json.dumps(stored))
    save_file(drafter.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder


def loaded(dflash, folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(dflash, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def their_states(theirs, model, taps, anchor, size=8):
    block = model.model.embed_tokens(torch.tensor([[anchor, *[theirs.mask_token_id] * (size - 1)]]))
    positions = torch.arange(len(taps) + size)[None]
    return theirs(positions, noise_embedding=block, target_hidden=taps[None])[0]


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_dflash_gives_our_outputs_and_our_drafts(dflash, llama, tmp_path, kind):
    target, drafter = random_drafter(llama, kind)
    theirs, ours = loaded(dflash, saved(drafter, tmp_path)), load_drafter(tmp_path)
    assert ours.config == drafter.config
    model, taps = target.model, torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    for_states, for_drafts = (Proposer(ours, FrozenHead.of(model)) for _ in range(2))
    # The context outgrows the window, and the last block is a short one.
    for start, end, size in ((0, 3, 8), (3, 30, 8), (30, 31, 8), (31, 40, 2)):
        expected = their_states(theirs, model, taps[:end], end, size)
        states = for_states.states(taps[start:end], end, size)
        torch.testing.assert_close(states, expected, rtol=1e-4, atol=1e-4)
        drafts = model.lm_head(expected[1:]).argmax(-1)
        if ours.candidate_selector:
            drafts = theirs.propose(expected[None, 1:], torch.tensor([end]), model.lm_head, 0)[0][0]
        assert for_drafts.propose(taps[start:end], end, size).tolist() == [end, *drafts.tolist()]


def their_block(speculators, selector, model, states, labels, scored):
    """One block's weighted loss, its count of correct drafts, and of labels that are candidates."""
    logits = model.lm_head(states)
    weights = scored * torch.exp(-(torch.arange(8) - 1) / 4)
    total = (cross_entropy(logits, labels, reduction="none") * weights).sum()
    if not selector:
        return total, ((logits.argmax(1) == labels) & scored).sum(), 0
    offered = logits.topk(selector.top_k).indices
    offered, places, found = speculators.metrics.selector_training_candidates(offered, labels)
    scores = selector.score_candidates(logits, states, labels.roll(1), offered)
    options = {"gamma": 4, "per_position_loss_weight": "fixed-exp-decay", "dpace_alpha": 0.5}
    mean = speculators.metrics.compute_selector_loss(
        scores[None], places[None], scored[None], 8, **options
    )
    correct = (scores.argmax(1) == places) & found & scored
    return total + mean * scored.sum(), correct.sum(), (found & scored).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_our_loss_and_gradients_are_the_references(dflash, speculators, llama, tmp_path, kind):
    """Ours packs the documents. dflash runs each block alone, and speculators selects."""
    (target, drafter), documents = random_drafter(llama, kind), tiny.documents()
    sums = plain_loss.packed_sums(target, drafter, tiny.batch_of(documents))

    theirs, model, selector = loaded(dflash, saved(drafter, tmp_path)), target.model, None
    if drafter.candidate_selector:
        sizes = {"vocab_size": 260, "hidden_size": 32, "rank": 8, "top_k": 90}
        theirs.candidate_selector = selector = speculators.model.CandidateSelector(**sizes)
        selector.load_state_dict(drafter.candidate_selector.state_dict())
    blocks = []
    for document in documents:
        ids = document.ids.long()
        states = model(ids[None], output_hidden_states=True).hidden_states
        taps = dflash.extract_context_feature(states, theirs.target_layer_ids)[0]
        ids, supervised = (torch.cat([x, x.new_zeros(8)]) for x in (ids, document.supervised))
        for p in (supervised[:-1] & supervised[1:]).nonzero()[:, 0].tolist():
            hidden = their_states(theirs, model, taps[:p], ids[p])
            labels, scored = ids[p : p + 8], supervised[p : p + 8] & (torch.arange(8) > 0)
            blocks.append(their_block(speculators, selector, model, hidden, labels, scored))
    total, correct, found = map(sum, zip(*blocks, strict=True))
    total.backward()

    assert (sums.loss, sums.correct) == (pytest.approx(total.item(), rel=1e-5), correct)
    plain_loss.assert_close_gradients(drafter, theirs)
    assert not selector or 0 < found < sums.slots


def test_a_label_that_is_no_candidate_is_never_correct(llama):
    """With one candidate the selector has no choice, so it must add nothing and change nothing."""
    (target, drafter), batch = random_drafter(llama, "dflash2"), tiny.batch_of(tiny.documents())
    drafter.config = replace(drafter.config, selector_top_k=1)
    with_selector = plain_loss.packed_sums(target, drafter, batch, Weighting("dpace"))
    drafter.candidate_selector = None
    assert with_selector == plain_loss.packed_sums(target, drafter, batch, Weighting("dpace"))
    assert with_selector.correct < with_selector.slots


@torch.no_grad()
def test_dflash2_starts_as_the_dflash_of_the_same_seed(llama):
    target, drafter = random_drafter(llama, "dflash2")
    configs, results = (tiny.target_and_drafter(llama)[1].config, drafter.config), []
    taps = torch.randn(9, 64)
    for config in configs:
        new = Drafter(config, torch.Generator().manual_seed(3))
        proposer = Proposer(new, FrozenHead.of(target.model))
        results.append((proposer.states(taps, 5, 8), proposer.propose(taps, 6, 8)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_validation_eval_and_dflash_agree_on_a_trained_export(dflash, trained, tmp_path, capsys):
    made = trained("llama")
    settings = {"steps": 45, "anchors": 48, "batches_per_step": 1, "lr": 1e-2, "max_new_tokens": 24}
    assert made.job.run(output=tmp_path, held_out_data=made.data, **settings, **BOTH) == 0
    stored = json.loads((tmp_path / "drafter/config.json").read_text())
    assert stored["layer_types"] == ["sliding_attention"] * 2
    assert (stored["use_sliding_window"], stored["is_causal"]) == (True, False)
    theirs, ours = loaded(dflash, tmp_path / "drafter"), load_drafter(tmp_path)
    target, gains = Target(str(made.target), torch.float32), set()
    for prompt in prompts_for(target):
        expected = dflash.dflash_generate(
            theirs, target.model, torch.tensor([prompt]), 30, None, return_stats=True
        )
        assert speculate(target.model, ours, prompt, [], 30).gains == expected.acceptance_lengths
        gains |= set(expected.acceptance_lengths)
    assert gains > {1, 4}

    capsys.readouterr()
    inputs = {"target": made.target, "drafter": tmp_path, "data": made.data}
    assert tiny.command("eval", "--json", **inputs, max_new_tokens=24) == 0
    report = json.loads(capsys.readouterr().out)
    measured = tiny.read_jsonl(tmp_path / "metrics.jsonl")[-1]["acceptance_length"]
    assert report["lossless"]
    # They differ by the export's rounding, and by the shortened block at the length limit.
    assert report["acceptance_length"] == pytest.approx(measured, rel=0.1)


def test_ranks_train_like_one_process(job, tmp_path):
    job.settings |= BOTH | {"batches_per_step": 2, "steps": 3}
    assert job.run(output=tmp_path / "alone") == 0
    forked_ranks.train(job, [{}, {}], shard_optimizer=True)
    for name in ("loss", "grad_norm"):
        assert job.column(name) == pytest.approx(job.column(name, tmp_path / "alone"), rel=1e-4)


def test_bench_and_the_smoke_test_run_them(job, llama, capsys):
    small = {name: job.settings[name] for name in ("block_size", "batch_tokens", "anchors")}
    assert tiny.command("bench", target=llama, drafter_layers=1, **small, **BOTH) == 0
    assert tiny.command("train", "--smoke", **job.settings | BOTH | {"drafter_layers": 3}) == 0
    assert capsys.readouterr().err.count("DFlash2, a window of 9") == 2


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        ({}, {"method": "dflash2"}, "method: was dflash, now dflash2"),
        ({}, {"sliding_window": 9}, "sliding_window: was the default, now 9"),
        (BOTH, {"sliding_window": 9}, "method: was dflash2, now dflash"),
        (BOTH, {"method": "dflash2"}, "sliding_window: was 9, now the default"),
    ],
)
def test_a_run_does_not_resume_as_another_kind(job, capsys, first, then, words):
    assert job.run(steps=1, **first) == 0
    stored = json.loads((job.output / "checkpoints/step-00000001/checkpoint.json").read_text())
    assert stored["format"] == (3 if first else 2)
    assert job.run(steps=2, **then) == 2
    assert words in capsys.readouterr().err


def test_a_run_of_release_0_2_0_replaces_its_own_export(tmp_path):
    job = tiny.Job(FORMAT_1 / "target", FORMAT_1 / "rows.jsonl", tmp_path / "out")
    shutil.copytree(FORMAT_1 / "run", job.output)
    shutil.copytree(FORMAT_1 / "drafter", job.output / "drafter")
    assert job.run(steps=3, drafter_layers=1, max_new_tokens=8) == 0
    assert not list(job.output.glob("drafter/*.kept-*"))
    # Later exports are known by a hash that covers this.
    assert (
        storage.latest(job.output).record.drafter == storage.latest(FORMAT_1 / "run").record.drafter
    )
    stored = json.loads((job.output / "drafter/config.json").read_text())
    spelt_out = {"is_causal": False, "use_sliding_window": False, "input_embedding_scale": 1}
    assert stored.items() >= spelt_out.items()


def test_a_window_shorter_than_a_block_is_refused(job, capsys):
    assert job.run(sliding_window=3) == 2
    assert "set --sliding-window to 4 or more" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sliding_window": 7}, "shorter than a block"),
        ({"use_sliding_window": False}, "need use_sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types must list"),
        ({"is_causal": "no"}, "must be true or false"),
        ({"architectures": ["DFlashDraftModel"]}, "other keys describe"),
        ({"selector_top_k": 0}, "selector_top_k is 0"),
        ({"selector_top_k": 999}, "more than the vocabulary"),
        ({"conv_group_size": 5}, "does not divide"),
    ],
)
def test_a_config_that_cannot_be_is_refused(llama, changes, words):
    stored = served_config(random_drafter(llama, "everything")[1].config)
    (stored["dflash_config"] if changes.keys() <= SIZES.keys() else stored).update(changes)
    with pytest.raises(ValueError, match=words):
        read_served_config(stored)


@pytest.mark.parametrize(("sliding", "kept"), [((), ()), ((3,), (0,)), (range(5), (0, 1))])
def test_two_layers_keep_each_kind_of_layer(llama, sliding, kept):
    config = replace(tiny.target_and_drafter(llama)[1].config, num_hidden_layers=5)
    config = replace(config, sliding_layers=tuple(sliding), sliding_window=9 if sliding else None)
    assert config.with_two_layers().sliding_layers == kept
