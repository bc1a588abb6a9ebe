"""Turning rows into token ids, each marked as supervised or not."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer import log
from trainer.chat import Chat, Passage
from trainer.errors import InputError
from trainer.rows import Row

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
    """What became of the rows."""

    kept: int = 0
    tokens: int = 0
    supervised: int = 0
    cut: int = 0
    first_cut: str = ""
    dropped: int = 0
    first_dropped: str = ""

    def announce(self, label: str, limit: int) -> None:
        if self.cut:
            rows = log.count(self.cut, "row")
            log.notice(f"{label}: cut {rows} to {limit} tokens, first {self.first_cut}")
        if self.dropped:
            log.notice(
                f"{label}: dropped {log.count(self.dropped, 'row')} with no two supervised tokens "
                f"in a row within the first {limit}, first {self.first_dropped}"
            )
        rows = log.count(self.kept, "row")
        log.notice(f"{label}: {rows}, {self.tokens} tokens, {self.supervised} supervised")


def tokenize(
    rows: Iterable[Row], tokenizer: Any, chat: Chat, tally: Tally, *, limit: int, mask_token_id: int
) -> Iterator[Document]:
    """The documents that can hold an anchor, each cut to `limit` tokens."""
    rows, pace = iter(rows), log.Pace()
    while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for row, whole in zip(part, _encode(part, tokenizer, chat), strict=True):
            short = [Document(d.ids[:limit], d.supervised[:limit]) for d in whole]
            kept = [d for d in short if (d.supervised[:-1] & d.supervised[1:]).any()]
            if any((d.ids == mask_token_id).any() for d in kept):
                raise InputError(
                    f"{row.where}: this row holds the mask token, "
                    f"{tokenizer.decode([mask_token_id])!r} (id {mask_token_id})",
                    "remove the row, or set --mask-token-id to a token that the data never uses",
                )
            if not kept:
                tally.dropped += 1
                tally.first_dropped = tally.first_dropped or row.where
                continue
            if any(len(d.ids) > limit for d in whole):
                tally.cut += 1
                tally.first_cut = tally.first_cut or row.where
            tally.kept += 1
            tally.tokens += sum(len(d.ids) for d in kept)
            tally.supervised += sum(int(d.supervised.sum()) for d in kept)
            yield from kept
        pace.notice(f"data: tokenized {tally.kept + tally.dropped} rows")


def _encode(rows: Sequence[Row], tokenizer: Any, chat: Chat) -> Iterator[list[Document]]:
    def encodings(texts: list[str], *, special: bool) -> Iterator[Any]:
        if texts:
            yield from tokenizer(texts, add_special_tokens=special, verbose=False).encodings

    passages = [chat.passages(row) for row in rows]
    # The template has written any BOS token already.
    chats = encodings([p.text for of_row in passages for p in of_row], special=False)
    texts = encodings([row.text for row in rows if not row.messages], special=True)
    for row, of_row in zip(rows, passages, strict=True):
        if row.messages:
            yield [_marked(next(chats), passage) for passage in of_row]
        else:
            ids = torch.tensor(next(texts).ids, dtype=torch.int32)
            yield [Document(ids, torch.ones(len(ids), dtype=torch.bool))]


def _marked(encoding: Any, passage: Passage) -> Document:
    first, last = np.array(encoding.offsets).reshape(-1, 2).T
    supervised = np.zeros(len(first), dtype=bool)
    for start, end in passage.spans:
        supervised |= (last > start) & (first < end)
    return Document(torch.tensor(encoding.ids, dtype=torch.int32), torch.from_numpy(supervised))
