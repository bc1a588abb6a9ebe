"""Eleven faults that DFlash trainers have shipped.

Each test runs a check on the trainer as it is, puts the fault in, and requires the check to fail.
"""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._inductor.kernel.flex.flex_decoding import _use_flex_decoding
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic

from tests.trainer import tiny
from tests.trainer.data.test_rows import turns
from tests.trainer.data.test_tokenization import marked
from tests.trainer.helpers import forked_ranks, plain_loss
from tests.trainer.target.test_speculative import check_lossless
from trainer import attention, lm_head
from trainer.attention import Layout
from trainer.checkpoint import hf_format
from trainer.data import chat, packing
from trainer.distributed import sharded_optimizer
from trainer.target import drafter_config, hidden_states
from trainer.target.loading import Target


@pytest.fixture
def caught(monkeypatch):
    """`with caught(check) as patch:` puts a fault in, which `check` must notice."""

    @contextmanager
    def guarded_by(check):
        check()
        with monkeypatch.context() as patch:
            yield patch
            with pytest.raises(AssertionError):
                check()

    return guarded_by


def after(patch, owner, name, change):
    """Pass what a function returns through `change`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def test_a_mask_by_block_index_shows_the_future(caught, llama):
    rule = Layout.rule
    with caught(lambda: plain_loss.check_loss(llama)) as patch:

        def by_block(layout):
            ends = (layout.anchors // layout.block_size + 1) * layout.block_size
            return rule(replace(layout, anchors=ends))

        patch.setattr(Layout, "rule", by_block)


@pytest.mark.parametrize("shifted", ["features", "labels", "loss mask", "taps"])
def test_a_shift_by_one(caught, llama, shifted):
    with caught(lambda: plain_loss.check_loss(llama)) as patch:
        if shifted == "features":
            after(patch, hidden_states.Taps, "__call__", lambda features: features.roll(-1, 0))
        elif shifted == "taps":
            recorder = hidden_states.Recorder
            patch.setattr(
                hidden_states, "Recorder", lambda x, ids: recorder(x, [i - 1 for i in ids])
            )
        elif shifted == "labels":
            after(
                patch, packing._Packed, "batch", lambda b: replace(b, labels=b.labels.roll(-1, 1))
            )
        else:
            after(patch, packing._Packed, "batch", lambda b: replace(b, scored=b.scored.roll(1, 1)))


def test_tied_embeddings_leave_the_head_random(caught, llama):
    assert "lm_head.weight" not in load_file(llama / "model.safetensors")
    with caught(lambda: plain_loss.check_loss(llama)) as patch:
        after(patch, lm_head.FrozenHead, "of", lambda v: replace(v, head=torch.randn_like(v.head)))


def test_the_mask_token_falls_back_to_pad_which_is_eos(caught, tmp_path):
    folder = tiny.make_target(tmp_path, special=["<|reserved|>", *tiny.SPECIAL[:3]], eos_token_id=3)
    words = tiny.tokenizer(template="plain", special=["<|reserved|>", *tiny.SPECIAL[:3]])
    words.pad_token = words.eos_token
    words.save_pretrained(folder)

    def check():
        target, drafter = tiny.target_and_drafter(folder)
        assert drafter.config.mask_token_id not in (target.tokenizer.pad_token_id, *target.stop_ids)

    with caught(check) as patch:
        patch.setattr(
            drafter_config, "_mask_token", lambda target, _: target.tokenizer.pad_token_id
        )


def test_a_padding_row_is_fully_masked(caught):
    def check():
        batch = tiny.batch_of(tiny.documents())
        assert not batch.scored[-1].any()
        layout = Layout(batch.anchors - batch.positions[batch.anchors], batch.anchors, 40, 8)
        # A plain softmax: some kernels forgive an empty row, and others give NaN.
        assert torch.where(layout.dense_mask(), 0, -torch.inf).softmax(1).isfinite().all()

    rule = Layout.rule
    with caught(check) as patch:

        def without_padding(layout):
            return lambda b, h, q, k: rule(layout)(b, h, q, k) & (layout.anchors[q // 8] > 0)

        patch.setattr(Layout, "rule", without_padding)


@pytest.mark.parametrize("fault", ["nested base ignored", "partial factor copied"])
def test_rope_is_not_served_as_it_was_trained(caught, tmp_path, fault):
    folder = tiny.make_target(tmp_path, "qwen3_next")
    stored = json.loads((folder / "config.json").read_text())
    assert "rope_theta" not in stored
    assert stored["rope_parameters"]["partial_rotary_factor"] == 0.25

    def check():
        config = hf_format.served_config(tiny.target_and_drafter(folder)[1].config)
        assert config["rope_theta"] == 500
        rope = transformers.Qwen3Config.from_dict(config).rope_parameters
        assert rope == {"rope_type": "default", "rope_theta": 500}

    with caught(check) as patch:
        if fault == "nested base ignored":
            after(patch, tiny, "drafter_config", lambda config: replace(config, rope_theta=10000.0))
        else:
            copied = {"rope_parameters": stored["rope_parameters"]}
            after(patch, hf_format, "served_config", lambda config: config | copied)


def test_a_template_rewrites_earlier_turns(caught):
    template = tiny.CHATML.replace("m.content", "m.content if loop.last else m.content[3:]")
    row = {"messages": turns("...q1", "hm a1", "q2", "so a2")}

    def check():
        supervised = [text[text.index("[") :] for text in marked(row, template=template)]
        assert supervised == ["[hm a1>]", "[so a2>]"]

    with caught(check) as patch:
        # Spans found turn by turn, laid over the text of the whole conversation.
        after(
            patch,
            chat.Chat,
            "passages",
            lambda found: [chat.Passage(found[-1].text, sum((p.spans for p in found), ()))],
        )


def check_isolation(folder):
    model, documents = Target(str(folder), torch.float32).model, tiny.documents()
    packed = hidden_states.Taps(model, [1, 4], tiny.CPU)(tiny.batch_of(documents))
    alone = [model(d.ids[None], output_hidden_states=True).hidden_states for d in documents]
    expected = torch.cat([torch.cat([states[2], states[5]], dim=-1)[0] for states in alone])
    torch.testing.assert_close(packed[: len(expected)], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("argument", [{"use_cache": True}, {"attention_mask": torch.ones(1, 32)}])
def test_a_cache_or_a_mask_lets_packed_documents_leak(caught, llama, argument):
    forward = transformers.LlamaModel.forward
    with caught(lambda: check_isolation(llama)) as patch:

        def leaky(model, **inputs):
            packed = inputs.get("position_ids") is not None
            return forward(model, **inputs | (argument if packed else {}))

        patch.setattr(transformers.LlamaModel, "forward", leaky)


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_recurrent_state_crosses_packed_documents(caught, tmp_path, family):
    folder = tiny.make_target(tmp_path, family)
    with caught(lambda: check_isolation(folder)) as patch:
        patch.setattr(hidden_states, "EachDocument", lambda recurrent, _: recurrent)


def test_recurrent_state_keeps_rejected_drafts(caught, trained):
    made, layer = trained("qwen3_next"), transformers.cache_utils.LinearAttentionLayer
    crop = layer.crop
    with caught(lambda: check_lossless(made)) as patch:
        patch.setattr(layer, "crop", lambda self, _: crop(self, 0))


def save_only_this_ranks_shard():
    tensors = sharded_optimizer.ShardedOptimizer.tensors

    def own_shard(self, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                self._ranks, "start_all_gather", lambda to, own, _: to.copy_(own.repeat(2))
            )
            patch.setattr(self._ranks, "finish", lambda _: None)
            return tensors(self, **options)

    sharded_optimizer.ShardedOptimizer.tensors = own_shard


def test_all_ranks_share_one_optimizer_file(caught, job):
    """The file holds the shard of the rank that wrote it, and every rank resumes from that."""
    job.settings |= {"checkpoint_every": 3, "shard_optimizer": True}
    faults = {}

    def check():
        shutil.rmtree(job.output, ignore_errors=True)
        if any(ending.code for ending in forked_ranks.run(job, [{}, {}], faults=faults)):
            pytest.fail("this fault is silent until the run resumes")
        unbroken = job.column("loss")
        shutil.rmtree(job.output / "checkpoints/step-00000006")
        if any(ending.code for ending in forked_ranks.run(job, [{}, {}])):
            pytest.fail("the run must resume, rightly or wrongly")
        assert job.column("loss") == pytest.approx(unbroken, rel=1e-4)

    with caught(check):
        faults |= dict.fromkeys((0, 1), save_only_this_ranks_shard)


def flex_options(monkeypatch, capability, head_dim):
    """What our attention hands to Inductor on a GPU with 99 KiB of shared memory."""
    gpu = SimpleNamespace(shared_memory_per_block_optin=99 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(attention, "_compiled_flex", lambda: lambda *_, **kwargs: kwargs)
    query = SimpleNamespace(device=torch.device("cuda:0"), dtype=torch.bfloat16, shape=[head_dim])
    query.transpose = query.contiguous = lambda *_: query
    attend = attention.flex(Layout(torch.tensor([0]), torch.tensor([5]), 9, 4))
    return attend(query, query, query)["kernel_options"]


@pytest.mark.parametrize(("capability", "head_dim"), [((8, 6), 128), ((8, 9), 64), ((12, 0), 256)])
def test_flex_runs_out_of_shared_memory(caught, monkeypatch, capability, head_dim):
    """The kernels need a GPU. Here, Inductor's choice under our options must be no larger than its
    own for Blackwell workstation GPUs, less the one of those that is known not to fit."""

    def sizes(gpu, *, ours):
        options = flex_options(monkeypatch, gpu, head_dim) if ours else {}
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: gpu)
        (forward,) = CUDAConfigHeuristic().get_flex_attn_fwd_configs(head_dim, torch.bfloat16)
        (backward,) = CUDAConfigHeuristic().get_flex_attn_bwd_configs(head_dim, torch.bfloat16)
        tile = options.get("bwd_BLOCK_N1", backward.block_n1)
        stages = options.get("bwd_num_stages", backward.num_stages)
        return (
            forward.block_n * options.get("fwd_num_stages", forward.num_stages),
            tile * stages,
            tile,
        )

    def check():
        forward, backward, tile = sizes(capability, ours=True)
        max_forward, max_backward, _ = sizes((12, 0), ours=False)
        assert forward <= max_forward
        assert backward <= max_backward
        # 64 rows of 256 need 112 KiB at one stage.
        assert tile * head_dim < 64 * 256

    with caught(check) as patch:
        patch.setattr(attention, "_LARGE_SHARED_MEMORY", 0)


def test_flex_finds_no_kernel_for_few_queries(caught, monkeypatch):
    """The switch is one that this torch reads. gpu-check runs the kernel."""

    def check():
        options = flex_options(monkeypatch, (9, 0), 128)
        assert any(
            options.get(name)
            for name in _use_flex_decoding.__code__.co_consts
            if isinstance(name, str)
        )

    with caught(check) as patch:
        patch.setattr(attention, "_kernel_options", lambda *_: {})
