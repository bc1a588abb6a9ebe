"""The loss with no packing and no mask: a block at a time, from transformers' own parts."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.trainer import tiny
from trainer import loss
from trainer.checkpoint import hf_format
from trainer.lm_head import FrozenHead
from trainer.target import hidden_states


class PlainDrafter(nn.Module):
    """Built from the served config alone. One block, its own context, and so no mask."""

    def __init__(self, stored):
        super().__init__()
        self.config = config = transformers.Qwen3Config.from_dict(stored)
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


def packed_sums(target, drafter, batch, weighting=None):
    tapped = hidden_states.Taps(target.model, drafter.config.target_layer_ids, tiny.CPU)(batch)
    frozen_head = FrozenHead.of(target.model)
    return loss.accumulate(drafter, frozen_head, batch, tapped, weighting or loss.Weighting())


def assert_close_gradients(ours, theirs):
    for name, weight in ours.named_parameters():
        expected = theirs.get_parameter(name).grad
        assert (weight.grad - expected).norm() < 2e-4 * expected.norm(), name


def check_loss(folder, tokens=40):
    """Three packed documents and padding blocks give the plain loss and gradients."""
    target, drafter = tiny.target_and_drafter(folder)
    sums = packed_sums(target, drafter, tiny.batch_of(tiny.documents(), tokens))

    plain = PlainDrafter(hf_format.served_config(drafter.config))
    plain.load_state_dict(drafter.state_dict())
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    total, weights, correct, slots = plain_sums(plain, model, tiny.documents())
    total.backward()

    assert (sums.loss, sums.weight) == pytest.approx((total.item(), weights), rel=1e-5)
    assert (sums.correct, sums.slots, sums.tokens) == (correct, slots, 32)
    assert_close_gradients(drafter, plain)
