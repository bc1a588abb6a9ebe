"""Our drafter beside the paper's own code, and our loss beside SpecForge's."""

import importlib
import importlib.util

import pytest
import torch

from tests.trainer import tiny
from tests.trainer.helpers import plain_loss
from tests.trainer.target.test_speculative import prompts_for
from trainer.checkpoint.hf_format import load_drafter
from trainer.lm_head import FrozenHead
from trainer.loss import Weighting
from trainer.target.loading import Target
from trainer.target.proposer import Proposer
from trainer.target.speculative import speculate


@pytest.fixture
def specforge(need):
    need(
        not importlib.util.find_spec("specforge")
        and "it needs specforge, which scripts/test installs"
    )
    return importlib.import_module("benchmarks.specforge_peer")


def loaded(dflash, folder):
    model, report = dflash.DFlashDraftModel.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_dflash_loads_the_export_and_gives_our_outputs(dflash, trained, family):
    made = trained(family)
    assert_same_outputs(dflash, made.target, made.drafter)


@pytest.mark.parametrize("kind", tiny.SCALED_ROPE)
def test_a_warm_start_keeps_scaled_rope_as_dflash_computes_it(dflash, trained, tmp_path, kind):
    made, scaling = trained("llama"), tiny.SCALED_ROPE[kind]
    published = tiny.with_rope(made.drafter, tmp_path / "published", scaling)
    job = tiny.Job(made.target, tiny.write_rows(tmp_path / "r.jsonl", tiny.PAIRS), tmp_path / "out")
    # The second run resumes, and so takes the scaling from its checkpoint.
    for steps in (1, 2):
        assert job.run(init_from=published, steps=steps) == 0
    assert load_drafter(job.output).config.rope_scaling == scaling
    assert_same_outputs(dflash, made.target, job.output / "drafter")


def assert_same_outputs(dflash, target, drafter):
    theirs, ours = loaded(dflash, drafter), load_drafter(drafter)
    model, ids = Target(str(target), torch.float32).model, torch.arange(40, 77)[None]
    states = model(ids, output_hidden_states=True).hidden_states
    taps = dflash.extract_context_feature(states, theirs.target_layer_ids)
    block = model.model.embed_tokens(torch.tensor([[9, *[theirs.mask_token_id] * 3]]))
    expected = theirs(torch.arange(41)[None], noise_embedding=block, target_hidden=taps)[0]

    proposer = Proposer(ours, FrozenHead.of(model))
    proposer.states(taps[0, :30], anchor=5, size=4)
    torch.testing.assert_close(proposer.states(taps[0, 30:], anchor=9, size=4), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_dflash_gives_our_acceptance_lengths(dflash, trained, family):
    made = trained(family)
    theirs, ours = loaded(dflash, made.drafter), load_drafter(made.drafter)
    target, gains = Target(str(made.target), torch.float32), set()
    for prompt in prompts_for(target):
        expected = dflash.dflash_generate(
            theirs, target.model, torch.tensor([prompt]), 30, None, return_stats=True
        )
        decoded = speculate(target.model, ours, prompt, [], 30)
        assert decoded.gains == expected.acceptance_lengths
        assert prompt + decoded.tokens == expected.output_ids[0].tolist()
        gains |= set(decoded.gains)
    assert gains > {1, 4}


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen3", False)])
@pytest.mark.parametrize(("ours", "theirs"), [("decay", "dflash"), ("dpace", "dpace")])
def test_our_loss_and_gradients_are_specforges(specforge, tmp_path, family, tied, ours, theirs):
    """Ours packs the documents into one batch. SpecForge takes one at a time."""
    folder = tiny.make_target(tmp_path, family, tie_word_embeddings=tied)
    (target, drafter), documents = tiny.target_and_drafter(folder), tiny.documents()
    sums = plain_loss.packed_sums(target, drafter, tiny.batch_of(documents), Weighting(ours))

    frozen_head = FrozenHead.of(target.model)
    peer = specforge.peer(
        drafter, frozen_head, num_anchors=99, loss_decay_gamma=4, loss_type=theirs
    )
    total = weight = 0
    for document in documents:
        ids = document.ids.long()[None]
        states = target.model(ids, output_hidden_states=True).hidden_states
        taps = torch.cat([states[i + 1] for i in drafter.config.target_layer_ids], dim=-1)
        mean, _, metrics = peer(ids, taps, document.supervised.float()[None])
        divisor = metrics["loss_terms"][1]
        total, weight = total + mean * divisor, weight + divisor
    total.backward()

    assert sums.loss == pytest.approx(total.item(), rel=1e-5)
    plain_loss.assert_close_gradients(drafter, peer.draft_model)
    # With D-PACE, SpecForge divides by the count of sequences instead.
    assert ours == "dpace" or sums.weight == pytest.approx(float(weight))
