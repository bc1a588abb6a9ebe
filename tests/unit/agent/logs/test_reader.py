"""A log reads the same however its bytes arrive."""

from hypothesis import given
from hypothesis import strategies as st

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.diagnosis import diagnose
from dflashctl.agent.logs.reader import CHUNK, masked_bytes, pieces_of
from tests.unit.strategies import in_pieces, seeded, sizes

LOG_PARTS = [
    "step=3/9 loss=1.5\n",
    "step=4/9 loss=1.25\r\n",
    "\x1b[31mé☃ noise\x1b[0m\n",
    " 50%|#####     | 5/10 [00:01<00:01,  5.0it/s]\r",
    'Exception in thread d-1:\nTraceback (most recent call last):\n  File "a.py", line 1, in f\n'
    "    f()\nRuntimeError: CUDA out of memory.\n",
    "OSError: [Errno 28] No space left on device\n",
    "\n",
]


@seeded
@given(st.lists(st.sampled_from(LOG_PARTS), max_size=8), sizes)
def test_a_log_reads_the_same_under_any_chunking(parts, lengths):
    def read(chunks):
        analyzer, pieces = LogAnalyzer(), list(pieces_of(chunks))
        for piece in pieces:
            analyzer.feed(piece)
        progress = analyzer.tracker.progress
        return (
            "".join(pieces),
            analyzer.lines,
            progress["step"],
            progress["loss"],
            diagnose(analyzer),
        )

    data = "".join(parts).encode()
    assert read(iter(in_pieces(data, lengths), b"")) == read([data])


def test_a_whole_log_keeps_its_bytes_and_loses_its_secrets_wherever_it_is_cut(tmp_path):
    secret, log = "hf_s3cret-token", tmp_path / "log"

    def masked(data):
        log.write_bytes(data)
        with log.open("rb") as file:
            pieces = list(masked_bytes(file, [secret]))
        assert all(len(piece) < 2 * CHUNK for piece in pieces)
        return b"".join(pieces)

    odd = b"\x1b[31mred\x1b[0m \xff\0\r\nbar\rno line end"
    assert masked(odd) == odd
    for shift in range(len(secret)):
        one_line = b" " * shift + secret.encode() * 2 + (b" " + secret.encode()) * 40_000
        assert masked(one_line + b"\n") == b" " * shift + b"***" + b" ***" * 40_000 + b"\n"
    assert masked(b"hf_s3\x1b[1mcret-token\n") == b"***\n"
    assert masked(b"still writing hf_s3cret") == b"still writing ***"
