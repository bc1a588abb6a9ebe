"""Turning rows into token ids, each marked as supervised or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer import log
from trainer.chat import Chat, Passage
from trainer.errors import InputError
from trainer.rows import Row


@dataclass(frozen=True)
class Document:
    ids: Tensor
    """[T] int32."""
    supervised: Tensor
    """[T] bool."""


def tokenize(
    rows: Sequence[Row], tokenizer: Any, chat: Chat, *, limit: int, mask_token_id: int
) -> list[Document]:
    """The documents that can hold an anchor, each cut to `limit` tokens."""
    documents: list[Document] = []
    cut: list[str] = []
    dropped: list[str] = []
    for row in rows:
        whole = _encode_row(row, tokenizer, chat)
        short = [Document(d.ids[:limit].clone(), d.supervised[:limit].clone()) for d in whole]
        kept = [d for d in short if (d.supervised[:-1] & d.supervised[1:]).any()]
        if any((d.ids == mask_token_id).any() for d in kept):
            raise InputError(
                f"{row.where}: this row holds the mask token, "
                f"{tokenizer.decode([mask_token_id])!r} (id {mask_token_id})",
                "remove the row, or set --mask-token-id to a token that the data never uses",
            )
        if not kept:
            dropped.append(row.where)
        elif any(len(d.ids) > limit for d in whole):
            cut.append(row.where)
        documents += kept

    if cut:
        log.notice(f"data: cut {log.count(len(cut), 'row')} to {limit} tokens, first {cut[0]}")
    reason = f"no two supervised tokens in a row within the first {limit}"
    if not documents:
        raise InputError(
            f"nothing to train on: every row, from {dropped[0]} on, has {reason}",
            "give longer responses, or raise --batch-tokens if the prompts fill it",
        )
    if dropped:
        log.notice(
            f"data: dropped {log.count(len(dropped), 'row')} with {reason}, first {dropped[0]}"
        )
    log.notice(
        f"data: {log.count(len(rows) - len(dropped), 'row')}, "
        f"{sum(len(d.ids) for d in documents)} tokens, "
        f"{sum(int(d.supervised.sum()) for d in documents)} supervised"
    )
    return documents


def _encode_row(row: Row, tokenizer: Any, chat: Chat) -> list[Document]:
    if row.messages:
        return [_encode_passage(passage, tokenizer) for passage in chat.passages(row)]
    ids = torch.tensor(tokenizer(row.text, verbose=False)["input_ids"], dtype=torch.int32)
    return [Document(ids, torch.ones(len(ids), dtype=torch.bool))]


def _encode_passage(passage: Passage, tokenizer: Any) -> Document:
    # The template has written any BOS token already.
    encoded = tokenizer(
        passage.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    first, last = torch.tensor(encoded["offset_mapping"]).view(-1, 2).unbind(1)
    supervised = torch.zeros(len(first), dtype=torch.bool)
    for start, end in passage.spans:
        supervised |= (last > start) & (first < end)
    return Document(torch.tensor(encoded["input_ids"], dtype=torch.int32), supervised)
