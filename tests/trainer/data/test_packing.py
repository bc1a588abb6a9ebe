from collections import Counter
from functools import partial
from itertools import chain, islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.config.rank_env import RankEnv
from trainer.data.packing import WINDOW, Shape, batches, count_batches, some_batches
from trainer.data.tokenization import Document

SHAPE = Shape(tokens=30, anchors=6, block_size=4)
# Document n is n tokens long and made of the token n. Its first token is a prompt.
DOCUMENTS = [Document(torch.full((n,), n), torch.arange(n) > 0) for n in range(5, 14)]


def take(count, seed=0, cursor=0, documents=DOCUMENTS):
    return list(islice(batches(documents, SHAPE, seed, cursor), count))


def order(stream):
    return [n for batch in stream for n in batch.ids[batch.positions == 0].tolist() if n]


def test_every_batch_has_one_shape_and_whole_documents():
    for batch in take(12):
        assert (batch.ids.shape, batch.labels.shape) == ((30,), (6, 4))
        assert batch.tokens == sum(order([batch])) == batch.ids.count_nonzero()


def test_each_pass_holds_each_document_once_in_a_new_order():
    drawn = order(take(12))
    assert sorted(drawn[:9]) == sorted(drawn[9:18]) == list(range(5, 14))
    assert drawn[:9] != drawn[9:18]
    assert drawn[:9] != order(take(12, seed=1))[:9]


def test_anchors_are_sorted_distinct_and_drawn_afresh():
    stream = take(40, documents=[Document(torch.full((30,), 7), torch.arange(30) > 9)])
    draws = [batch.anchors.tolist() for batch in stream]
    assert all(anchors == sorted(set(anchors)) for anchors in draws)
    assert {p for anchors in draws for p in anchors} == set(range(10, 29))


def test_the_last_token_of_a_document_is_no_anchor():
    (batch,) = take(1, documents=[Document(torch.full((15,), 7), torch.arange(15) % 13 < 2)])
    assert batch.anchors.tolist() == [0, 13, 15, 28, 0, 0]


def test_a_cursor_continues_the_stream():
    stream = take(12)
    for index in (2, 7):
        resumed = take(3, cursor=stream[index].cursor)
        for ours, theirs in zip(resumed, stream[index + 1 :], strict=False):
            assert torch.equal(ours.ids, theirs.ids)
            assert torch.equal(ours.anchors, theirs.anchors)


@st.composite
def packings(draw):
    """A shape, and documents in which no token occurs twice, nor the padding's 0."""
    shape = Shape(draw(st.integers(2, 24)), draw(st.integers(1, 12)), draw(st.integers(2, 6)))
    marks = st.lists(st.booleans(), min_size=1, max_size=shape.tokens)
    documents = [
        Document(100 * n + torch.arange(len(supervised)), torch.tensor(supervised))
        for n, supervised in enumerate(draw(st.lists(marks, min_size=1, max_size=6)), 1)
    ]
    return shape, documents


QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@QUICK
@given(packings(), st.integers(0, 9))
def test_any_packing_scores_the_supervised_tokens_that_follow_an_anchor(packing, seed):
    shape, documents = packing
    whole = {int(d.ids[0]): d.ids.tolist() for d in documents}
    supervised = {int(token) for d in documents for token in d.ids[d.supervised]}
    drawn = []
    for batch in islice(batches(documents, shape, seed, 0), len(documents)):
        ids = batch.ids.tolist()
        firsts = [token for token in ids if token in whole]
        packed = [token for first in firsts for token in whole[first]]
        assert ids == packed + [0] * (shape.tokens - len(packed))
        assert batch.positions[: len(packed)].tolist() == [token % 100 for token in packed]
        drawn += firsts
        assert (batch.tokens, batch.cursor) == (len(packed), len(drawn))

        qualified = [p for p, token in enumerate(ids) if {token, token + 1} <= supervised]
        anchors = batch.anchors.tolist()[: len(qualified)]
        assert anchors == sorted(set(anchors) & set(qualified))
        assert not batch.scored[len(anchors) :].any()
        for anchor, labels, scored in zip(anchors, batch.labels, batch.scored, strict=False):
            following = range(ids[anchor] + 1, ids[anchor] + shape.block_size)
            assert labels[scored].tolist() == [t for t in following if t in supervised]
    assert sorted(drawn[: len(documents)]) == sorted(whole)


@QUICK
@given(packings(), st.integers(1, 4), st.integers(0, 3), st.integers(0, 20))
def test_any_count_of_ranks_deals_out_the_same_steps(packing, size, spare, cursor):
    (shape, documents), per_step = packing, size + spare
    lengths = torch.tensor([len(document.ids) for document in documents])
    alone = batches(documents, shape, 0, cursor)
    streams = {
        rank_env: some_batches(
            documents, lengths, shape, 0, cursor, partial(rank_env.takes, per_step=per_step)
        )
        for rank_env in (RankEnv(rank, size) for rank in range(size))
    }

    def described(step):
        return sorted((b.cursor, b.ids.tolist(), b.anchors.tolist()) for b in step)

    for _ in range(3):
        dealt = [
            b for rank_env, own in streams.items() for b in islice(own, rank_env.share_of(per_step))
        ]
        assert described(dealt) == described(islice(alone, per_step))


@QUICK
@given(packings(), st.integers(1, 7), st.integers(0, 9))
def test_any_cursor_continues_the_stream_under_any_window(packing, window, seed):
    shape, documents = packing
    lengths = torch.tensor([len(document.ids) for document in documents])

    def described(cursor, count):
        stream = some_batches(documents, lengths, shape, seed, cursor, lambda _: True, window)
        return [(b.cursor, b.ids.tolist(), b.anchors.tolist()) for b in islice(stream, count)]

    whole = described(0, 10)
    for index, (cursor, *_) in enumerate(whole[:7], 1):
        assert described(cursor, 3) == whole[index : index + 3]


def test_counting_ends_even_if_a_document_is_longer_than_a_batch():
    assert count_batches(torch.tensor([15, 31, 15]), SHAPE) in (2, 3)


def uniform(shortest, longest, count):
    draws = torch.Generator().manual_seed(0)
    return torch.randint(shortest, longest + 1, (count,), generator=draws)


def numbered(lengths, tokens=3072, cursor=0, window=WINDOW):
    """The batches up to the end of the first pass, each as the numbers of its documents."""
    documents = [
        Document(torch.full((n,), i + 1), torch.zeros(n, dtype=torch.bool))
        for i, n in enumerate(lengths.tolist())
    ]
    shape, groups = Shape(tokens, 1, 2), []
    for batch in some_batches(documents, lengths, shape, 0, cursor, lambda _: True, window):
        groups.append([i - 1 for i in batch.ids[batch.positions == 0].tolist() if i])
        if batch.cursor >= len(lengths):
            del groups[-1][len(groups[-1]) - batch.cursor + len(lengths) :]
            break
    return groups


@pytest.mark.parametrize("spread", [(200, 2300), (200, 1400), (500, 2300), (20, 200)])
def test_batches_are_nearly_full_and_a_pass_has_each_document_once(spread):
    lengths = uniform(*spread, 2500)
    groups = numbered(lengths)
    assert sorted(i for group in groups for i in group) == list(range(2500))
    assert lengths.sum() / (3072 * len(groups)) > 0.95
    assert count_batches(lengths, Shape(3072, 1, 2)) == pytest.approx(len(groups), rel=0.015)


@pytest.mark.parametrize("spread", [(200, 2300), (20, 200)])
def test_the_lengths_in_a_step_vary_no_more_than_under_plain_shuffling(spread):
    lengths = uniform(*spread, 4000)

    def variation(groups):
        steps = [list(chain(*groups[i : i + 8])) for i in range(0, len(groups) - 8, 8)]
        return torch.stack([lengths[step].float().mean() for step in steps]).std()

    assert variation(numbered(lengths)) < 1.25 * variation(numbered(lengths, window=1))


def test_another_batch_size_repeats_or_skips_only_documents_of_one_window():
    lengths = uniform(200, 2300, 3 * WINDOW)
    before = [i for group in numbered(lengths) for i in group]
    cursor = WINDOW + WINDOW // 2
    after = [i for group in numbered(lengths, 4096, cursor) for i in group]
    counts = Counter(before[:cursor] + after)
    repeated, skipped = ({i for i in before if counts[i] == n} for n in (2, 0))
    assert 0 < len(repeated) == len(skipped) <= WINDOW // 2
    assert repeated | skipped <= set(before[WINDOW : 2 * WINDOW])


def test_a_large_pass_is_estimated_from_a_sample_unless_the_window_is_1():
    """The count under a window of 1 is release 0.2.0's, on which a run's schedule depends."""
    lengths, shape = uniform(200, 2300, 200_000), Shape(3072, 1, 2)
    assert count_batches(lengths, shape) == pytest.approx(
        lengths.sum().item() / 3072 / 0.99, rel=0.01
    )
    assert count_batches(lengths, shape, window=1) == 110_125
