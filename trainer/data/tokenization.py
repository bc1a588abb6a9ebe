"""Turning rows into token ids, each marked as supervised or not."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.data.chat import Chat, Passage
from trainer.data.rows import Row
from trainer.utils import log
from trainer.utils.errors import BadRow

# The tokenizer spreads a list of texts over the cores.
_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Document:
    ids: Tensor
    """[T] int32."""
    supervised: Tensor
    """[T] bool."""


class Documents(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Document: ...


@dataclass
class Tally:
    """Counts of the rows that were kept, cut or dropped. A token cache stores these fields."""

    kept: int = 0
    tokens: int = 0
    supervised: int = 0
    cut: int = 0
    first_cut: str = ""
    dropped: int = 0
    first_dropped: str = ""
    bad: int = 0
    first_bad: str = ""
    without_reasoning: int = 0
    cut_prompts: int = 0

    def announce(self, label: str, limit: int) -> None:
        if self.bad:
            rows = log.count(self.bad, "bad row")
            log.notice(f"{label}: dropped {rows}, first {self.first_bad}")
        if self.without_reasoning:
            rows = log.count(self.without_reasoning, "row")
            log.notice(f"{label}: left out the reasoning of {rows}, since thinking is off")
        if self.cut:
            rows = log.count(self.cut, "row")
            log.notice(f"{label}: cut {rows} to {limit} tokens, first {self.first_cut}")
        if self.cut_prompts:
            log.notice(f"{label}: {self.cut_prompts} of those kept only the end of a long prompt")
        if self.dropped:
            log.notice(
                f"{label}: dropped {log.count(self.dropped, 'row')} without two consecutive "
                f"supervised tokens in the first {limit}, first {self.first_dropped}"
            )
        rows = log.count(self.kept, "row")
        log.notice(f"{label}: {rows}, {self.tokens} tokens, {self.supervised} supervised")


@dataclass(frozen=True)
class Tokenizer:
    tokenizer: Any
    """The target's own tokenizer."""
    chat: Chat
    limit: int
    """The maximum number of tokens in a document."""
    mask_token_id: int
    skip_bad: bool = False
    window: int | None = None
    """How far back the drafter sees, if that is limited in every layer."""
    warm: bool = False
    """Whether the run starts from a trained drafter, whose mask token cannot change."""

    def documents(self, rows: Iterable[Row], tally: Tally) -> Iterator[Document]:
        """Yield the rows' documents, cut to the limit, except those with no possible anchor."""
        rendered, throttle = self._rendered(rows, tally), log.Throttle()
        while part := list(itertools.islice(rendered, _ROWS_AT_ONCE)):
            for (row, _), uncut in zip(part, self._encode(part), strict=True):
                with self._skipping_bad_rows(tally):
                    yield from self._usable(row, uncut, tally)
            throttle.notice(f"data: tokenized {tally.kept + tally.dropped + tally.bad} rows")

    @contextmanager
    def _skipping_bad_rows(self, tally: Tally) -> Iterator[None]:
        try:
            yield
        except BadRow as refusal:
            if not self.skip_bad:
                raise
            tally.bad += 1
            tally.first_bad = tally.first_bad or refusal.cause

    def _rendered(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[Row, list[Passage]]]:
        for row in rows:
            with self._skipping_bad_rows(tally):
                passages = self.chat.passages(row)
                tally.without_reasoning += any(one.without_reasoning for one in passages)
                yield row, passages

    def _encode(self, part: Sequence[tuple[Row, list[Passage]]]) -> Iterator[list[Document]]:
        def encodings(texts: list[str], *, special: bool) -> Iterator[Any]:
            if texts:
                yield from self.tokenizer(
                    texts, add_special_tokens=special, verbose=False
                ).encodings

        # The template has written any BOS token already.
        chats = encodings([p.text for _, passages in part for p in passages], special=False)
        texts = encodings([row.text for row, _ in part if not row.messages], special=True)
        for row, passages in part:
            if row.messages:
                yield [_marked(next(chats), passage) for passage in passages]
            else:
                ids = torch.tensor(next(texts).ids, dtype=torch.int32)
                yield [Document(ids, torch.ones(len(ids), dtype=torch.bool))]

    def _usable(self, row: Row, uncut: list[Document], tally: Tally) -> list[Document]:
        ends = [self._end_of_prompt(d) or d for d in uncut]
        short = [Document(d.ids[: self.limit], d.supervised[: self.limit]) for d in ends]
        kept = [d for d in short if (d.supervised[:-1] & d.supervised[1:]).any()]
        if any((d.ids == self.mask_token_id).any() for d in kept):
            cause = (
                f"{row.where}: this row holds the mask token, "
                f"{self.tokenizer.decode([self.mask_token_id])!r} (id {self.mask_token_id})"
            )
            if self.warm:
                raise BadRow(cause)
            raise BadRow(cause, "set --mask-token-id to a token that the data never uses")
        if not kept:
            tally.dropped += 1
            tally.first_dropped = tally.first_dropped or row.where
            return []
        if any(len(d.ids) > self.limit for d in uncut):
            tally.cut += 1
            tally.first_cut = tally.first_cut or row.where
        tally.cut_prompts += any(end is not d for end, d in zip(ends, uncut, strict=True))
        tally.kept += 1
        tally.tokens += sum(len(d.ids) for d in kept)
        tally.supervised += sum(int(d.supervised.sum()) for d in kept)
        return kept

    def _end_of_prompt(self, document: Document) -> Document | None:
        """Cut the start of a prompt that leaves no room for an anchor, if the window allows that.

        The target then computes its taps from less text than it does when it serves. So as much of
        the prompt stays as the response leaves room for, and never under half of the document.
        """
        ids, supervised = document.ids, document.supervised
        if self.window is None or self.window > self.limit - 2:
            return None
        anchors = (supervised[:-1] & supervised[1:]).nonzero()
        if not len(anchors) or (prompt := int(anchors[0])) <= self.limit - 2:
            return None
        start = prompt - max(self.window, self.limit // 2, self.limit - (len(ids) - prompt))
        # The first token stays, outside every window, since some targets fail without their BOS.
        return Document(*(torch.cat([x[:1], x[start + 1 :]]) for x in (ids, supervised)))


def _marked(encoding: Any, passage: Passage) -> Document:
    first, last = np.array(encoding.offsets).reshape(-1, 2).T
    supervised = np.zeros(len(first), dtype=bool)
    for start, end in passage.spans:
        supervised |= (last > start) & (first < end)
    return Document(torch.tensor(encoding.ids, dtype=torch.int32), torch.from_numpy(supervised))
