"""The count of useful FLOPs, against torch's count of the products that really run."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.trainer import tiny
from trainer.attention import dense
from trainer.data.packing import Shape, pack
from trainer.data.tokenization import Document
from trainer.lm_head import FrozenHead
from trainer.loss import Weighting, backpropagate
from trainer.model import Drafter, DrafterConfig
from trainer.target.hidden_states import Taps
from trainer.training.flops import FlopCount

aten = torch.ops.aten
LENGTHS = 13, 6, 13
WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}


def counted(function, *arguments, rules=None):
    """The FLOPs of a call, by operator."""
    counter = FlopCounterMode(display=False, custom_mapping=rules)
    with sdpa_kernel(SDPBackend.MATH), counter:
        function(*arguments)
    return counter.get_flop_counts()["Global"]


def only_projections(left, right, **_):
    """Other batched products are attention over all pairs, the delta rule in chunks, and RoPE."""
    heads, rows, width = left
    return 2 * rows * width * right[2] if heads == 1 and width > 1 else 0


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {}, [13] * 4),
        ("qwen3", WINDOWS, [13, 13, 4, 4]),
        ("qwen3_moe", {}, [13] * 4),
        ("qwen3_next", {}, [13] * 2),
        ("qwen3_5", {}, [13] * 2),
    ],
)
def test_the_targets_count_is_torchs_without_the_masked_pairs(tmp_path, family, changes, windows):
    target, drafter = tiny.target_and_drafter(tiny.make_target(tmp_path, family, **changes))
    # torch does not count the grouped product of all experts at once.
    target.model.config._experts_implementation = "eager"
    batch, recurrent_layers = tiny.batch_of(tiny.documents()), 4 - len(windows)
    taps = Taps(target.model, drafter.config.target_layer_ids, tiny.CPU)
    flops = counted(taps, batch, rules={aten.bmm: only_projections})
    projections = flops[aten.mm] + flops[aten.bmm]
    pairs = sum(min(i + 1, window) for window in windows for n in LENGTHS for i in range(n))
    # The convolution runs over three more positions in each document, and drops them.
    convolution = flops.get(aten.convolution, 0) * 32 // (32 + 3 * len(LENGTHS))
    delta_rule = recurrent_layers * 32 * 6 * 4 * 8 * 8
    count = FlopCount(target.model, drafter.config)
    assert count.target(batch) == projections + pairs * 4 * 4 * 16 + convolution + delta_rule


def test_the_drafters_count_is_torchs_without_the_masked_pairs_and_unscored_slots(llama):
    target, drafter = tiny.target_and_drafter(llama)
    batch, masks = tiny.batch_of(tiny.documents(), tokens=32, anchors=10), []

    def kernel(layout):
        masks.append(layout.dense_mask())
        return dense(layout)

    taps, head = torch.ones(32, 64), FrozenHead.of(target.model)
    flops = counted(backpropagate, drafter, head, batch, taps, Weighting(), kernel)
    hidden = torch.ones(10, 7, 32)
    head_flops = counted(head.score, hidden, batch.labels[:, 1:], hidden.clone())
    logits, (mask,) = head_flops[aten.mm], masks
    attention = flops[aten.bmm] * int(mask.sum()) // mask.numel()
    count = FlopCount(target.model, drafter.config)
    assert count.drafter(batch) == flops[aten.mm] - logits + attention
    assert count.head(batch) == logits * int(batch.scored.sum()) // 70 < logits


def test_dflash2_and_a_window_are_counted_as_torch_counts_them(llama):
    target, drafter = tiny.target_and_drafter(llama, method="dflash2", sliding_window=9)
    config, masks = replace(drafter.config, sliding_layers=(1,), is_causal=None), []
    batch = tiny.batch_of(tiny.documents(), tokens=32, anchors=10)
    batch.scored[:, 1:] = True

    def kernel(layout):
        masks.append(layout.dense_mask())
        return dense(layout)

    inputs = FrozenHead.of(target.model), batch, torch.ones(32, 64), Weighting(), kernel
    flops = counted(backpropagate, Drafter(config, drafter.state_dict()), *inputs)
    hidden_pairs = sum(int((~mask).sum()) for mask in masks)
    # The candidates' logits are computed a second time, which is no useful work.
    wasted = 3 * hidden_pairs * 4 * 4 * 16 + 70 * 4 * config.selector_top_k * 32
    count = FlopCount(target.model, config)
    assert count.drafter(batch) + count.head(batch) == sum(flops.values()) - wasted


def test_padding_tokens_and_padding_blocks_do_not_count(llama):
    target, drafter = tiny.target_and_drafter(llama)
    count, documents = FlopCount(target.model, drafter.config), tiny.documents()
    assert count(tiny.batch_of(documents, 32, 21)) == count(tiny.batch_of(documents, 99, 50))
    assert count(tiny.batch_of(documents, 32, 21)) > count(tiny.batch_of(documents, 32, 20))


def test_a_batch_of_qwen3_8b_is_110_tflop():
    shape = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
    }
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(
            transformers.Qwen3Config(num_hidden_layers=36, **shape)
        )
    config = DrafterConfig(
        num_hidden_layers=5,
        rope_theta=1e6,
        num_target_layers=36,
        target_layer_ids=(1, 9, 17, 25, 33),
        block_size=16,
        mask_token_id=0,
        **shape,
    )
    documents = [Document(torch.ones(n).long(), torch.arange(n) >= n // 4) for n in (1848, 1200)]
    batch = pack(documents, Shape(3072, 512, 16), torch.Generator(), 2)
    assert FlopCount(model, config)(batch) == pytest.approx(110e12, rel=0.02)
