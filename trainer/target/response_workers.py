"""Target threads that answer prompts, as speculative decoding will verify them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Queue

import torch

from trainer.config.settings import Settings
from trainer.data.rows import Row
from trainer.devices import Group, as_group, current, sharing_cores
from trainer.target.capacity import require_room
from trainer.target.generation import generate
from trainer.target.loading import Target
from trainer.target.recurrent import Serialized, wrap_recurrent
from trainer.target.sampling import Sampler
from trainer.target.split import place_for_decoding
from trainer.utils import log
from trainer.utils.errors import BadRow
from trainer.utils.threads import ThreadGroup

Tokens = dict[int, list[int]]
"""Token ids, by the index of their row."""

# A batch is padded to its longest prompt, so prompts longer than this get smaller batches.
_TYPICAL_PROMPT_TOKENS = 1024


@contextmanager
def response_workers(
    target: Target, devices: Sequence[torch.device | Group], settings: Settings, done: int = 0
) -> Iterator[Callable[[Sequence[Row]], list[Row]]]:
    """Start the threads. Yields a function that adds a response to each conversation it gets.

    `done` is the number of rows that an earlier run answered.
    """
    groups = list(map(as_group, devices))
    require_room(target, groups)
    models = {group: place_for_decoding(target.model, group) for group in dict.fromkeys(groups)}
    for model in models.values():
        wrap_recurrent(model.model.layers, Serialized)
    threads = ThreadGroup()
    # `respond` waits for every batch that it submits, so these hold at most one call's rows.
    asked: Queue[Tokens] = Queue()
    answered: Queue[Tokens] = Queue()

    def work(group: Group) -> None:
        with current(group[0]):
            while batch := threads.get(asked):
                prompts = list(batch.values())
                samplers = [Sampler.of(settings, done + index) for index in batch]
                ids = generate(
                    models[group], prompts, target.stop_ids, settings.max_new_tokens, samplers
                )
                threads.put(answered, dict(zip(batch, ids, strict=True)))

    def respond(rows: Sequence[Row]) -> list[Row]:
        nonlocal done
        prompts = _prompts(rows, target)
        batches = _batches(prompts, settings.prepare_batch_size)
        for batch in batches:
            threads.put(asked, batch)
        continuations = {
            index: ids for _ in batches for index, ids in threads.get(answered).items()
        }
        done += len(rows)
        return [
            _with_response(row, prompts.get(i, []), continuations.get(i, []), target)
            if row.messages
            else row
            for i, row in enumerate(rows)
        ]

    with sharing_cores([group[0] for group in groups]):
        for index, group in enumerate(groups):
            threads.start(f"target-{index}", partial(work, group))
        try:
            yield respond
        finally:
            threads.stop()


def _prompts(rows: Sequence[Row], target: Target) -> Tokens:
    """Tokenize the prompts of the conversations that can be answered."""
    prompts = {}
    for index, row in enumerate(rows):
        try:
            if row.messages and len(ids := target.prompt_ids(row)) < target.context:
                prompts[index] = ids
            elif row.messages:
                log.notice(f"prepare: {row.where} fills the target's context; left unanswered")
        except BadRow as refusal:
            log.notice(f"prepare: {refusal.cause}; left unanswered")
    return prompts


def _batches(prompts: Tokens, size: int) -> list[Tokens]:
    """Group the prompts longest first, so that a batch too large for the device fails early."""
    left, batches = sorted(prompts.items(), key=lambda item: -len(item[1])), []
    while left:
        count = max(1, min(size, size * _TYPICAL_PROMPT_TOKENS // len(left[0][1])))
        batches.append(dict(left[:count]))
        left = left[count:]
    return batches


def _with_response(row: Row, prompt: list[int], continuation: list[int], target: Target) -> Row:
    ids = continuation[: target.context - len(prompt)]
    ended = bool(ids) and ids[-1] in target.stop_ids
    text = target.tokenizer.decode(ids[:-1] if ended else ids, clean_up_tokenization_spaces=False)
    messages = (*row.messages, {"role": "assistant", "content": text})
    return replace(row, messages=messages, unfinished=not ended)
