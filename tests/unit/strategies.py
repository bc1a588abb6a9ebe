"""Inputs for the property tests. The examples are the same in every run."""

import io
from itertools import cycle

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0$"), max_size=20)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
names = st.text("ab.-~ \n'\"$(*[é\\", min_size=1, max_size=4).filter(lambda n: n not in (".", ".."))
sizes = st.lists(st.integers(1, 200), min_size=1, max_size=5)


def in_pieces(data, lengths):
    stream, lengths = io.BytesIO(data), cycle(lengths)
    return lambda most=1 << 30: stream.read(min(most, next(lengths)))
