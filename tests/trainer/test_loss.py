"""The packed, masked loss against a plain one: a block at a time, from transformers' own parts."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.trainer import tiny
from trainer import loss
from trainer.architecture import drafter_config
from trainer.batches import Shape, pack
from trainer.documents import Document
from trainer.export import served_config
from trainer.model import Drafter
from trainer.settings import Settings
from trainer.target import Taps, Target

CPU = torch.device("cpu")
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


class PlainDrafter(nn.Module):
    """Built from the served config alone. One block, its own context, and so no mask."""

    def __init__(self, served):
        super().__init__()
        self.config = config = transformers.Qwen3Config.from_dict(served)
        config._attn_implementation = "eager"
        width = config.hidden_size
        self.fc = nn.Linear(len(config.dflash_config["target_layer_ids"]) * width, width, False)
        self.hidden_norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(
            qwen3.Qwen3DecoderLayer(config, i) for i in range(config.num_hidden_layers)
        )
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)

    def forward(self, taps, x):
        context = self.hidden_norm(self.fc(taps))
        rope = self.rotary(x, torch.arange(len(context) + len(x))[None])
        for layer in self.layers:
            both = torch.cat([context, layer.input_layernorm(x)])[None]
            x = x + layer.self_attn(both, rope, None)[0][0, len(context) :]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x)


def plain_sums(plain, model, documents):
    own, size = plain.config.dflash_config, plain.config.block_size
    total = weights = correct = slots = 0
    for document in documents:
        ids, supervised = document.ids.long(), document.supervised.tolist()
        states = model(ids[None], output_hidden_states=True).hidden_states
        taps = torch.cat([states[i + 1][0] for i in own["target_layer_ids"]], dim=-1)
        for p in range(len(ids) - 1):
            if not (supervised[p] and supervised[p + 1]):
                continue
            block = torch.tensor([ids[p], *[own["mask_token_id"]] * (size - 1)])
            logits = model.lm_head(plain(taps[:p], model.model.embed_tokens(block)))
            for k in range(1, min(size, len(ids) - p)):
                if supervised[p + k]:
                    weight = math.exp(-(k - 1) / 4)
                    total += weight * cross_entropy(logits[k], ids[p + k])
                    weights += weight
                    correct += int(logits[k].argmax() == ids[p + k])
                    slots += 1
    return total, weights, correct, slots


def sample_documents():
    draws = torch.Generator().manual_seed(1)
    marks = ["...xxxxx..xxx", "xxxxxx", "..xxxxxxxxxxx"]
    return [
        Document(
            torch.randint(4, 9, (len(mark),), generator=draws, dtype=torch.int32),
            torch.tensor([c == "x" for c in mark]),
        )
        for mark in marks
    ]


def build(folder, dtype=torch.float32):
    target = Target(str(folder), dtype)
    settings = Settings("", tiny.ROOT, tiny.ROOT, block_size=8, drafter_layers=2)
    draws = torch.Generator().manual_seed(0)
    drafter = Drafter(drafter_config(target, settings), draws)
    for weight in drafter.parameters():
        # Large and unequal, so that a swapped norm or a wrong position shows.
        weight.data += 0.2 * torch.randn(weight.shape, generator=draws)
    return target, drafter


def packed_sums(target, drafter, tokens=40):
    batch = pack(sample_documents(), Shape(tokens, 30, 8), torch.Generator(), cursor=3)
    taps = Taps(target, drafter.config.target_layer_ids, CPU)(batch.ids, batch.positions)
    return loss.accumulate(drafter, target.vocabulary(), batch, taps)


@pytest.mark.parametrize(
    ("family", "changes", "tokens"),
    [
        ("llama", {}, 40),
        ("llama", {"tie_word_embeddings": False}, 32),
        ("qwen3", {"vocab_size": 264}, 32),
        ("qwen3", {"tie_word_embeddings": False}, 40),
        ("qwen3_moe", MOE, 40),
    ],
)
def test_loss_and_gradients_equal_the_plain_ones(tmp_path, monkeypatch, family, changes, tokens):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 15_000)
    target, drafter = build(tiny.make_target(tmp_path, family, **changes))
    sums = packed_sums(target, drafter, tokens)

    plain = PlainDrafter(served_config(drafter.config))
    plain.load_state_dict(drafter.state_dict())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    total, weights, correct, slots = plain_sums(plain, model, sample_documents())
    total.backward()

    assert (sums.loss, sums.weight) == pytest.approx((total.item(), weights), rel=1e-5)
    assert (sums.correct, sums.slots, sums.tokens) == (correct, slots, 32)
    for name, weight in drafter.named_parameters():
        expected = plain.get_parameter(name).grad
        assert (weight.grad - expected).norm() < 1e-4 * expected.norm(), name


def test_bfloat16_is_close_and_keeps_fp32_gradients(llama):
    exact = packed_sums(*build(llama))
    target, drafter = build(llama, torch.bfloat16)
    rounded = packed_sums(target, drafter)
    assert rounded.loss != exact.loss
    assert rounded.loss == pytest.approx(exact.loss, rel=0.02)
    assert {weight.grad.dtype for weight in drafter.parameters()} == {torch.float32}


@pytest.mark.parametrize(("block_size", "gamma"), [(16, 7), (10, 5), (8, 4)])
def test_weights_decay_as_in_the_paper(block_size, gamma):
    weights = loss.slot_weights(torch.ones(1, block_size, dtype=torch.bool))[0, 1:]
    assert weights.tolist() == pytest.approx([math.exp(-k / gamma) for k in range(block_size - 1)])
