"""Having the target write responses, in batches, to a file that a later run can continue.

Line n of the file answers request n. It carries a hash of the request, the target and the length
limit, by which a rerun tells its own lines from anyone else's.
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
from trainer.devices import choose_devices, choose_dtype
from trainer.target.loading import Target
from trainer.target.response_workers import responders
from trainer.utils import log
from trainer.utils.errors import InputError, writing
from trainer.utils.files import digest, exclusive

_OPENING = b'{"request": "'
# Prompts are sorted by length within this many batches a device, which saves most of the padding.
_BATCHES_AT_ONCE = 4


def prepare(settings: Settings, data: Data) -> None:
    """Write every row to the output file, with the target's response as its last turn."""
    output = settings.output
    _check_output(output, data.path)
    devices = choose_devices(settings.target_devices)
    target = Target(settings.target, choose_dtype(settings.dtype, devices), settings.thinking)
    target.warn_of_slow_paths(devices)
    if answered := sum(bool(row.messages) and not row.needs_response for row in data):
        log.notice(f"prepare: the target rewrites {log.count(answered, 'last response')}")
    _check_prompts(data, target, settings)
    with exclusive(output, output):
        _answer(map(Row.as_request, data), data.count, target, settings, output)
    log.notice(f"prepare: the responses are in {output}")


def _check_output(output: Path, data: Path) -> None:
    if output.exists() and output.samefile(data):
        raise InputError(f"{output} is the data file itself", "choose another --output")
    if output.parent.exists() and output.parent.samefile(data):
        raise InputError(f"{output} would become a shard of {data}", "choose another --output")
    if output.suffix.lower() in (".gz", ".parquet"):
        raise InputError(
            f"prepare writes plain JSONL, which it can continue, and not {output.suffix}",
            "end --output in .jsonl",
        )


def _check_prompts(data: Data, target: Target, settings: Settings) -> None:
    """Meet a prompt that the template refuses now, and not days into the answering."""
    if not settings.skip_bad:
        for row in data:
            if row.messages:
                target.chat.prompt(row)


def completed(data: Data, target: Target, settings: Settings, path: Path) -> Iterator[Row]:
    """The rows, with the target's response in each that has none. `path` keeps the responses."""
    if not data.unanswered:
        yield from data
        return
    _check_prompts(data, target, settings)
    _answer((row for row in data if row.needs_response), data.unanswered, target, settings, path)
    with path.open("rb") as answers:
        for row in data:
            yield parse_row(json.loads(next(answers)), row.where) if row.needs_response else row


def _answer(rows: Iterable[Row], total: int, target: Target, settings: Settings, to: Path) -> None:
    asked = [target.fingerprint, settings.max_new_tokens, *target.chat.options.items()]
    requests = ((digest([row.to_json(), *asked]), row) for row in rows)
    done, requests_left = _skip_answered(to, requests)
    if done == total:
        return
    target.require_generation()
    log.notice(f"prepare: the target answers {log.count(total - done, 'row')}")
    devices = choose_devices(settings.target_devices)
    at_once = settings.prepare_batch_size * len(devices) * _BATCHES_AT_ONCE
    unfinished = 0
    with responders(target, devices, settings) as respond:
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
    """How many requests `path` answers, and the rest. Removes a line that a kill cut short."""
    done = 0
    if not path.exists():
        return done, requests
    advice = f"choose another --output, or remove {path} to have it written again"
    with path.open("r+b") as file:
        for key, request in requests:
            line, opening = file.readline(), _OPENING + key.encode()
            if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                file.truncate(file.tell() - len(line))
                return done, itertools.chain([(key, request)], requests)
            done += 1
            if not line.startswith(opening):
                raise InputError(
                    f"{path}:{done} is not the answer to {request.where} "
                    "from this target with this max_new_tokens and thinking",
                    advice,
                )
            try:
                parse_row(json.loads(line), request.where)
            except ValueError as error:
                raise InputError(f"{path}:{done}: {error}", advice) from None
    return done, requests
