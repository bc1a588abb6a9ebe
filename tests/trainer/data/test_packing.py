from functools import partial
from itertools import islice

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.config.rank_env import RankEnv
from trainer.data.packing import Shape, batches, some_batches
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
