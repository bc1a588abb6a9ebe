"""The frames between the CLI and the agent."""

import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflashctl.agent.common.protocol import Channel
from tests.unit.strategies import in_pieces, seeded, sizes, values


@seeded
@given(st.lists(values | st.binary(max_size=50) | st.just(b"ab" * 9000), max_size=5), sizes)
def test_frames_arrive_whole_under_any_chunking(messages, lengths):
    sent = []
    for message in messages:
        Channel(None, sent.append).send(message)
    channel = Channel(in_pieces(b"".join(sent), lengths), None)
    assert [channel.receive() for _ in messages] == messages
    with pytest.raises(EOFError):
        channel.receive()


@seeded
@given(values, st.data())
def test_a_frame_that_is_cut_or_damaged_is_never_another_message(message, data):
    sent = []
    Channel(None, sent.append).send(message)
    at = data.draw(st.integers(1, len(sent[0]) - 1))
    with pytest.raises(EOFError):
        Channel(io.BytesIO(sent[0][:at]).read, None).receive()
    damaged = sent[0][:at] + bytes([sent[0][at] ^ 0x55]) + sent[0][at + 1 :]
    with suppress(EOFError):
        assert Channel(io.BytesIO(damaged).read, None).receive() == message
