"""Writing the target's responses, in batches, to a file that a later run can continue."""

import gc
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from trainer.config.settings import Settings
from trainer.data import response_file
from trainer.data.dataset import Data
from trainer.data.rows import Row, parse_row
from trainer.devices import choose_groups
from trainer.target.loading import Target
from trainer.target.response_workers import response_workers
from trainer.utils import log

# Prompts are sorted by length within this many batches per device, which saves most of the padding.
_BATCHES_AT_ONCE = 4


def check_prompts(data: Data, target: Target, settings: Settings) -> None:
    """Render every prompt now, so that the template does not refuse one days into the work."""
    if not settings.skip_bad:
        for row in data:
            if row.messages:
                target.chat.prompt(row)


def with_responses(data: Data, target: Target, settings: Settings, path: Path) -> Iterator[Row]:
    """Yield the rows, adding the target's response where there is none. `path` stores those."""
    if not data.unanswered:
        yield from data
        return
    check_prompts(data, target, settings)
    write_responses(
        (row for row in data if row.needs_response), data.unanswered, target, settings, path
    )
    with path.open("rb") as answers:
        for row in data:
            if row.needs_response:
                row = parse_row(json.loads(next(answers)), row.where, legacy=data.legacy)
            yield row


def write_responses(
    rows: Iterable[Row], total: int, target: Target, settings: Settings, to: Path
) -> None:
    asked = [target.fingerprint, settings.max_new_tokens, *target.chat.options.items()]
    asked += settings.sampling_key
    done, requests_left = response_file.unanswered(to, rows, asked)
    if done == total:
        return
    target.require_generation()
    if settings.endpoint:
        log.notice(
            f"data: only `prepare` asks {settings.endpoint}, so this machine writes the missing "
            "responses\n  to use the server, run `prepare`, and give its file to `train` as --data"
        )
    log.notice(f"prepare: the target answers {log.count(total - done, 'row')}")
    devices = choose_groups(settings.target_devices)
    at_once = settings.prepare_batch_size * len(devices) * _BATCHES_AT_ONCE
    unfinished = 0
    with response_workers(target, devices, settings, done) as respond:
        while part := list(itertools.islice(requests_left, at_once)):
            answers = respond([row for _, row in part])
            response_file.append(to, zip((key for key, _ in part), answers, strict=True))
            done += len(part)
            unfinished += sum(row.unfinished for row in answers)
            log.notice(f"prepare: {done} of {total} rows are in {to}")
    gc.collect()  # The layers of a split target refer to themselves, and fill the GPUs.
    torch.cuda.empty_cache()
    if unfinished:
        log.notice(f"prepare: {log.count(unfinished, 'response')} stopped at the length limit")
