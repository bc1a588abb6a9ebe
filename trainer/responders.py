"""Target threads that answer prompts: greedily, as speculative decoding will verify them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Queue

import torch

from trainer import log
from trainer.crew import Crew
from trainer.devices import copy_to, current, sharing_cores
from trainer.generation import generate
from trainer.rows import Row
from trainer.settings import Settings
from trainer.target import Target

Tokens = dict[int, list[int]]
"""Token ids, by the index of their row."""


@contextmanager
def responders(
    target: Target, devices: Sequence[torch.device], settings: Settings
) -> Iterator[Callable[[Sequence[Row]], list[Row]]]:
    """Yields a function that returns its rows, with a response at the end of each conversation."""
    models = {device: copy_to(target.model, device, share=True) for device in set(devices)}
    crew = Crew()
    # `respond` waits for all that it hands out, so these hold no more than one call's rows.
    asked: Queue[Tokens] = Queue()
    answered: Queue[Tokens] = Queue()

    def work(device: torch.device) -> None:
        with current(device):
            while batch := crew.get(asked):
                prompts = list(batch.values())
                ids = generate(models[device], prompts, target.stop_ids, settings.max_new_tokens)
                crew.put(answered, dict(zip(batch, ids, strict=True)))

    def respond(rows: Sequence[Row]) -> list[Row]:
        prompts = {index: target.prompt_ids(row) for index, row in enumerate(rows) if row.messages}
        batches = _batches(prompts, target.context, settings.prepare_batch_size)
        for batch in batches:
            crew.put(asked, batch)
        continuations = {index: ids for _ in batches for index, ids in crew.get(answered).items()}
        return [
            _with_response(row, prompts[i], continuations.get(i, []), target)
            if row.messages
            else row
            for i, row in enumerate(rows)
        ]

    with sharing_cores(devices):
        for index, device in enumerate(devices):
            crew.start(f"target-{index}", partial(work, device))
        try:
            yield respond
        finally:
            crew.dismiss()


def _batches(prompts: Tokens, context: int, size: int) -> list[Tokens]:
    """Longest first, so that a batch too large for the device fails early."""
    fitting = [(index, ids) for index, ids in prompts.items() if len(ids) < context]
    fitting.sort(key=lambda item: -len(item[1]))
    return [dict(fitting[start : start + size]) for start in range(0, len(fitting), size)]


def _with_response(row: Row, prompt: list[int], continuation: list[int], target: Target) -> Row:
    if not continuation:
        log.notice(f"prepare: {row.where} fills the target's context; left unanswered")
    ids = continuation[: target.context - len(prompt)]
    ended = bool(ids) and ids[-1] in target.stop_ids
    text = target.tokenizer.decode(ids[:-1] if ended else ids, clean_up_tokenization_spaces=False)
    messages = (*row.messages, {"role": "assistant", "content": text})
    return replace(row, messages=messages, unfinished=not ended)
