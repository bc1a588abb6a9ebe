from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

from trainer.attention import Layout, Limits, flex, sdpa


def test_the_mask_spelt_out():
    # Documents start at 0 and 3. The blocks at 4 and 5 overlap, and the last one is padding.
    layout = Layout(torch.tensor([0, 3, 3, 0]), torch.tensor([2, 4, 5, 0]), 7, block_size=2)
    picture = ["".join(".x"[seen] for seen in row) for row in layout.dense_mask().tolist()]
    blocks = ["xx.....xx......", "...x.....xx....", "...xx......xx..", ".............xx"]
    assert picture == [row for row in blocks for _ in range(2)]


def test_a_window_and_causality_spelt_out():
    layout = Layout(torch.tensor([3, 0]), torch.tensor([7, 0]), 8, 3, Limits(4, causal=True))
    picture = ["".join(".x"[seen] for seen in row) for row in layout.dense_mask().tolist()]
    assert picture[:3] == ["....xxx.x.....", ".....xx.xx....", "......x.xxx..."]
    assert picture[3:] == ["...........x..", "...........xx.", "...........xxx"]


def two_documents(seed):
    """Sizes that no tile divides, with full, partial and empty tiles, and padding blocks."""
    draws = torch.Generator().manual_seed(seed)
    first = torch.randint(140, 300, (20,), generator=draws).sort().values
    second = torch.randint(310, 400, (12,), generator=draws).sort().values
    anchors = torch.cat([first, second, torch.zeros(3, dtype=torch.long)])
    return Layout(torch.where(anchors >= 300, 300, 0), anchors, 410, block_size=8)


def test_the_block_mask_covers_exactly_the_tiles_of_the_dense_mask():
    layout = two_documents(0)
    dense, sparse = layout.dense_mask(), layout.block_mask()
    tiles = [[tile.any() for tile in rows.split(128, dim=1)] for rows in dense.split(128)]
    assert sparse.to_dense()[0, 0].tolist() == torch.tensor(tiles).int().tolist()
    assert sparse.full_kv_num_blocks.sum() > 0
    assert sparse.sparsity() > 0


@pytest.mark.parametrize(
    "layout",
    [
        two_documents(1),
        Layout(torch.tensor([0]), torch.tensor([5]), 9, block_size=4),
        replace(two_documents(1), limits=Limits(20, causal=True)),
        # The first slot sees two whole tiles of context, and the last slot only one.
        Layout(torch.zeros(16).long(), torch.full([16], 384), 384, 8, Limits(260)),
        # Only the last slots see the second tile.
        Layout(torch.tensor([0]), torch.tensor([5]), 126, 4, Limits(causal=True)),
    ],
)
def test_the_block_mask_is_torchs_and_leaves_shared_state_alone(layout, monkeypatch):
    theirs = create_block_mask(layout.rule(), None, None, *layout.shape, device="cpu")
    monkeypatch.setattr("torch.fx.traceback.current_meta", None)
    for ours, expected in zip(layout.block_mask().as_tuple(), theirs.as_tuple(), strict=True):
        if torch.is_tensor(expected):
            torch.testing.assert_close(ours, expected, check_stride=expected.shape[-1] > 1)
        elif not callable(expected):
            assert ours == expected


def test_strips_equal_one_dense_call_in_outputs_and_gradients():
    layout = two_documents(0)
    queries, keys = layout.shape
    shapes = (6, queries), (2, keys), (2, keys)
    inputs = [torch.randn(1, *shape, 16, requires_grad=True) for shape in shapes]
    ours = sdpa(layout)(*inputs)
    dense = scaled_dot_product_attention(*inputs, layout.dense_mask(), enable_gqa=True)
    torch.testing.assert_close(ours, dense)
    pull = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, pull) for x in (ours, dense)))


@torch.no_grad()
@pytest.mark.parametrize("limits", [Limits(), Limits(150, causal=True)], ids=["plain", "limited"])
def test_compiled_flex_equals_sdpa_and_new_anchors_compile_nothing(limits):
    for seed, stance in ((0, "default"), (1, "fail_on_recompile")):
        layout = replace(two_documents(seed), limits=limits)
        queries, keys = layout.shape
        query = torch.randn(1, queries, 6, 16).transpose(1, 2)
        key, value = (torch.randn(1, keys, 2, 16).transpose(1, 2) for _ in range(2))
        attend = flex(layout)
        with torch.compiler.set_stance(stance):
            result = attend(query, key, value)
        torch.testing.assert_close(result, sdpa(layout)(query, key, value))
