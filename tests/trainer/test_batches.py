from itertools import islice

import torch

from trainer.batches import Shape, batches
from trainer.documents import Document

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
