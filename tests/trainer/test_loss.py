import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.trainer import tiny
from tests.trainer.helpers import plain_loss
from trainer import attention, lm_head, loss
from trainer.lm_head import FrozenHead
from trainer.loss import Weighting


@pytest.mark.parametrize(
    ("family", "changes", "tokens"),
    [
        ("llama", {}, 40),
        ("llama", {"tie_word_embeddings": False}, 32),
        ("qwen3", {"vocab_size": 264}, 32),
        ("qwen3", {"tie_word_embeddings": False}, 40),
        *((family, {}, 40) for family in ("qwen3_moe", *tiny.HYBRIDS)),
    ],
)
def test_loss_and_gradients_equal_the_plain_ones(tmp_path, monkeypatch, family, changes, tokens):
    # Neither divides the batch or a block.
    monkeypatch.setitem(lm_head._ROWS_AT_ONCE, "cpu", 50)
    monkeypatch.setattr(attention, "_STRIP", 36)
    plain_loss.check_loss(tiny.make_target(tmp_path, family, **changes), tokens)


def test_bfloat16_is_close_and_keeps_fp32_gradients(llama):
    batch = tiny.batch_of(tiny.documents())
    target, precise = tiny.target_and_drafter(llama)
    exact = plain_loss.packed_sums(target, precise, batch)
    target, drafter = tiny.target_and_drafter(llama, torch.bfloat16)
    rounded = plain_loss.packed_sums(target, drafter, batch)
    assert rounded.loss != exact.loss
    assert rounded.loss == pytest.approx(exact.loss, rel=0.02)
    for ours, theirs in zip(drafter.parameters(), precise.parameters(), strict=True):
        assert ours.grad.dtype == torch.float32
        assert torch.cosine_similarity(ours.grad.flatten(), theirs.grad.flatten(), 0) > 0.9


@pytest.mark.parametrize(
    ("block_size", "chosen", "gamma"), [(16, None, 7), (10, None, 5), (8, None, 4), (8, 2, 2)]
)
def test_weights_decay_as_in_the_paper(block_size, chosen, gamma):
    scored = torch.ones(1, block_size - 1, dtype=torch.bool)
    weights = Weighting("decay", chosen)(torch.zeros(scored.shape), scored)[0]
    assert weights.tolist() == pytest.approx([math.exp(-k / gamma) for k in range(block_size - 1)])


def test_dpace_weights_worked_by_hand():
    chances = torch.tensor([[1.0, 0.5, 0.2, 0.6]])
    weights = Weighting("dpace")(-chances.log(), torch.tensor([[True, True, False, True]]))
    # The q are 1, 0.75 and 0.8, so their products are 1, 0.75 and 0.6.
    assert weights[0].tolist() == pytest.approx([2.35, 1.35, 0, 0.6])


def test_the_chosen_weights_reach_the_run(job, tmp_path):
    runs = {"a": {}, "b": {"loss_weights": "dpace"}, "c": {"loss_gamma": 0.5}}
    for name, settings in runs.items():
        assert job.run(output=tmp_path / name, steps=1, **settings) == 0
    assert len({job.column("grad_norm", tmp_path / name)[0] for name in runs}) == 3


def test_a_label_whose_chance_underflows_has_its_true_loss():
    head, hidden = torch.eye(4), torch.tensor([[300.0, 0, 0, 0], [0, 1, 2, 3]], requires_grad=True)
    labels, gradient = torch.tensor([1, 3]), torch.empty(2, 4)
    losses, correct = FrozenHead(head, head).score(hidden, labels, gradient)
    expected = cross_entropy(hidden, labels, reduction="none")
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), hidden)[0])
    assert correct.tolist() == [False, True]


class Shapes(TorchDispatchMode):
    """The shapes of all that operators return."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen += [(operator, x.shape) for x in tree_leaves(result) if torch.is_tensor(x)]
        return result


def test_logits_are_made_once_and_never_held_whole(llama, monkeypatch):
    monkeypatch.setitem(lm_head._ROWS_AT_ONCE, "cpu", 50)
    target, drafter = tiny.target_and_drafter(llama)
    assert target.model.config.vocab_size == 260
    with Shapes() as shapes:
        plain_loss.packed_sums(target, drafter, tiny.batch_of(tiny.documents(), anchors=30))
    wide = [(operator, shape) for operator, shape in shapes.seen if shape[-1:] == (260,)]
    assert max(shape.numel() for _, shape in wide) == 50 * 260
    # 30 blocks of 7 drafts, and none for the target.
    assert sum(shape[0] for operator, shape in wide if "mm" in str(operator)) == 210


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_drafter_on_another_device_touches_no_cpu_tensor(llama, monkeypatch, dtype):
    """`meta` refuses to mix with the CPU as CUDA does, and refuses to be read back too."""

    def dense(layout):
        mask = layout.dense_mask()
        return lambda *x: attention.scaled_dot_product_attention(*x, mask, enable_gqa=True)

    monkeypatch.setattr(attention, "flex", dense)
    meta = torch.device("meta")
    target, drafter = tiny.target_and_drafter(llama, dtype)
    inputs = FrozenHead.of(target.model).to(meta), tiny.batch_of(tiny.documents()).to(meta)
    for kind in ("decay", "dpace"):
        taps = torch.empty(40, 64, device=meta)
        assert loss.backpropagate(drafter.to(meta), *inputs, taps, Weighting(kind)).is_meta
    assert {weight.grad.device for weight in drafter.parameters()} == {meta}
