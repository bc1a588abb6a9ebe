"""No word of a secret is left, however it is escaped or cut, and other text stays as it is."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflashctl.agent.common.secrets import mask_half
from dflashctl.agent.common.text import clean_bytes, redact
from dflashctl.agent.logs.reader import pieces_of
from tests.rig.escapings import BY_BASH, ESCAPINGS
from tests.unit.strategies import seeded

quick = settings(seeded, max_examples=60)
# No escape has these letters, so any that is left over comes from the secret.
LETTERS = "GHJKLMPQ"
words = st.text(LETTERS, min_size=3, max_size=8)
others = st.text("\\\\''\"\" /&<%+$!`*\t\x01\x7fé☃😀\xa0", min_size=1, max_size=4)
lines = st.builds(
    lambda start, parts, end: start + "".join(a + b for a, b in parts) + end,
    st.just("") | others,
    st.lists(st.tuples(words, others), min_size=1, max_size=6),
    st.tuples(words, st.just("") | others).map("".join),
)
secrets = st.builds(
    str.join, st.sampled_from(["\n", "\r\n"]), st.lists(lines, min_size=1, max_size=3)
)
escapings = st.lists(st.sampled_from(sorted(ESCAPINGS)), max_size=3)


def escaped(text, names):
    for name in names:
        text = ESCAPINGS[name](text)
    return text


def left_of_a_secret(text):
    return "".join(re.findall(f"[{LETTERS}]", text))


@quick
@given(st.lists(secrets, min_size=1, max_size=2), escapings)
def test_a_secret_is_masked_in_any_three_escapings(values, names):
    printed = "before " + escaped(" and ".join(values), names) + " after"
    for text in (printed, clean_bytes(printed.encode())):
        masked = redact(text, values)
        assert left_of_a_secret(masked) == ""
        assert re.fullmatch(r"before .*\*\*\*.* after", masked, re.DOTALL)
        assert masked.count("\n") == text.count("\n")


@pytest.mark.parametrize("name", BY_BASH)
def test_a_secret_is_masked_as_bash_quotes_it(name):
    for secret in ("GHJ'KL \"M\\P$Q!`é☃/GH", "GHJ'KLM\té\nPQ\\GHJ K"):
        printed = BY_BASH[name](secret)
        assert left_of_a_secret(printed)
        assert left_of_a_secret(redact(printed, [secret])) == ""


@quick
@given(lines, escapings, st.floats(0, 1))
def test_less_than_six_letters_are_left_of_a_line_that_ends_within_a_secret(secret, names, share):
    printed = escaped(secret, names).encode()
    [line] = filter(None, pieces_of([b"x " + printed[: int(share * len(printed))]], [secret]))
    assert len(left_of_a_secret(redact(line, [secret]))) < 6


@quick
@given(lines, escapings, st.floats(0, 1), st.sampled_from([b"x", "é".encode(), b"\xff"]))
def test_a_long_line_is_not_cut_within_a_secret(secret, names, share, filler):
    printed = escaped(secret, names).encode()
    after = b"y" * ((1 << 15) - int(share * len(printed)))
    pieces = list(pieces_of([filler * 40_000 + printed + after, b"\n"], [secret]))
    assert len(pieces) == 2
    assert left_of_a_secret("".join(redact(piece, [secret]) for piece in pieces)) == ""
    assert "".join(pieces).count("y") == len(after)


@pytest.mark.parametrize(
    ("text", "values", "masked"),
    [
        ("a abcdefghijkl b", ["abcdefgh", "efghijkl"], "a *** b"),
        ('{"key": "a\\/b c+d"}', ["a/b c+d"], '{"key": "***"}'),
        ("key=a%2fb%20c%2bd&x=1", ["a/b c+d"], "key=***&x=1"),
        ("'ab\\ncd\\nef'", ["ab\ncd\nef"], "'***'"),
        ("x abc\ufffddef y", ["abc\udcffdef"], "x *** y"),
        ("x" + "abcdefg/" * 500, ["abcdefg/" * 500], "x***"),
        ("GPUs 0,1 of 12345", ["0,1", "12345", "      "], "GPUs 0,1 of 12345"),
        ("/data/users/bob https://", ["/data/users/al", "https://a.b"], "/data/users/bob https://"),
        ("\\" * 10_000, ["\\" * 20 + "é"], "\\" * 10_000),
    ],
    ids=range(9),
)
def test_only_the_secret_goes(text, values, masked):
    assert redact(text, values) == masked


def test_only_the_end_of_a_text_counts_as_half_a_secret():
    assert mask_half("hunter2 and hunter2h", ["hunter2hunter2"]) == "hunter2 and ***"
    assert mask_half("hunter2 and more", ["hunter2hunter2"]) == "hunter2 and more"


def test_a_near_miss_of_many_escapes_is_passed_over():
    """Two ways to match each escape would make this take 2 ** 50 steps."""
    text = "GHJKLM" + "\\x2f" * 50 + "Q"
    assert redact(text, ["GHJKLM" + "/" * 50 + "P"]) == text
