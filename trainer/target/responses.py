"""Writing the target's responses, in batches, to a file that a later run can continue.

Line n of the file answers request n. It carries a hash of the request, the target and the length
limit, so that a rerun can tell its own lines from any others.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.rows import Row, parse_row
from trainer.devices import choose_devices
from trainer.target.loading import Target
from trainer.target.response_workers import response_workers
from trainer.target.sampling import Sampler
from trainer.utils import log
from trainer.utils.errors import InputError, writing
from trainer.utils.files import digest

_LINE_PREFIX = b'{"request": "'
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
            yield parse_row(json.loads(next(answers)), row.where) if row.needs_response else row


def write_responses(
    rows: Iterable[Row], total: int, target: Target, settings: Settings, to: Path
) -> None:
    asked = [target.fingerprint, settings.max_new_tokens, *target.chat.options.items()]
    asked += Sampler.key(settings)
    requests = ((digest([row.to_json(), *asked]), row) for row in rows)
    done, requests_left = _skip_answered(to, requests)
    if done == total:
        return
    target.require_generation()
    log.notice(f"prepare: the target answers {log.count(total - done, 'row')}")
    devices = choose_devices(settings.target_devices)
    at_once = settings.prepare_batch_size * len(devices) * _BATCHES_AT_ONCE
    unfinished = 0
    with response_workers(target, devices, settings, done) as respond:
        while part := list(itertools.islice(requests_left, at_once)):
            answers = respond([row for _, row in part])
            with writing(to, "the same command continues it"), to.open("ab") as file:
                for (key, _), row in zip(part, answers, strict=True):
                    file.write(json.dumps({"request": key, **row.to_json()}).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            done += len(part)
            unfinished += sum(row.unfinished for row in answers)
            log.notice(f"prepare: {done} of {total} rows are in {to}")
    torch.cuda.empty_cache()
    if unfinished:
        log.notice(f"prepare: {log.count(unfinished, 'response')} stopped at the length limit")


def _skip_answered(
    path: Path, requests: Iterator[tuple[str, Row]]
) -> tuple[int, Iterator[tuple[str, Row]]]:
    """Count the requests that `path` answers, and return the rest. Drops a partial last line."""
    done = 0
    if not path.exists():
        return done, requests
    advice = f"choose another --output, or remove {path} to have it written again"
    with path.open("r+b") as file:
        for key, request in requests:
            line, opening = file.readline(), _LINE_PREFIX + key.encode()
            if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                file.truncate(file.tell() - len(line))
                return done, itertools.chain([(key, request)], requests)
            done += 1
            if not line.startswith(opening):
                raise InputError(
                    f"{path}:{done} is not the answer to {request.where} "
                    "for this target, --max-new-tokens, --thinking, --temperature and --seed",
                    advice,
                )
            try:
                parse_row(json.loads(line), request.where)
            except ValueError as error:
                raise InputError(f"{path}:{done}: {error}", advice) from None
    return done, requests
