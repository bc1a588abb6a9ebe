"""Having the target write responses, in batches, to a file that a later run can continue.

Line n of the file answers request n. It carries a hash of the request, the target and the length
limit, by which a rerun tells its own lines from anyone else's.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from trainer import log
from trainer.devices import choose_devices, choose_dtype, current
from trainer.errors import InputError
from trainer.files import digest, exclusive
from trainer.rows import Row, parse_row
from trainer.settings import Settings
from trainer.target import Target

_OPENING = b'{"request": "'


def prepare(settings: Settings, rows: Sequence[Row]) -> None:
    """Write every row to the output file, with the target's response as its last turn."""
    if settings.output.exists() and settings.output.samefile(settings.data):
        raise InputError(f"{settings.output} is the data file itself", "choose another --output")
    device = choose_devices(settings.target_devices)[0]
    target = Target(settings.target, choose_dtype(settings.dtype, [device]))
    answered = [bool(row.messages) and not row.needs_response for row in rows]
    if any(answered):
        log.notice(f"prepare: the target rewrites {log.count(sum(answered), 'last response')}")
    requests = [
        replace(row, messages=row.messages[:-1], unfinished=False) if drop else row
        for row, drop in zip(rows, answered, strict=True)
    ]
    with exclusive(settings.output, settings.output):
        _answer(requests, target, device, settings, settings.output)
    log.notice(f"prepare: the responses are in {settings.output}")


def fill_in(
    rows: Sequence[Row], target: Target, device: torch.device, settings: Settings
) -> list[Row]:
    """The rows, with the target's response in each that has none."""
    requests = [row for row in rows if row.needs_response]
    if not requests:
        return list(rows)
    answers = iter(_answer(requests, target, device, settings, settings.output / "responses.jsonl"))
    return [next(answers) if row.needs_response else row for row in rows]


def _answer(
    requests: Sequence[Row], target: Target, device: torch.device, settings: Settings, path: Path
) -> list[Row]:
    keys = [digest([r.to_json(), target.fingerprint, settings.max_new_tokens]) for r in requests]
    done = _read_back(path, requests, keys)
    if len(done) == len(requests):
        return done
    log.notice(f"prepare: the target answers {log.count(len(requests) - len(done), 'row')}")
    target.model.to(device)
    with path.open("ab") as file, current(device):
        while batch := requests[len(done) : len(done) + settings.prepare_batch_size]:
            for row in _respond(batch, target, settings.max_new_tokens):
                record = {"request": keys[len(done)], **row.to_json()}
                file.write(json.dumps(record).encode() + b"\n")
                done.append(row)
            file.flush()
            os.fsync(file.fileno())
            log.notice(f"prepare: {len(done)} of {len(requests)} rows are in {path}")
    # Training places only the layers that it needs, on each of its devices.
    target.model.to("cpu")
    torch.cuda.empty_cache()
    if unfinished := sum(row.unfinished for row in done):
        log.notice(f"prepare: {log.count(unfinished, 'response')} stopped at the length limit")
    return done


def _read_back(path: Path, requests: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    """The answers that `path` holds already. Removes a last line that a kill cut short."""
    done: list[Row] = []
    if not path.exists():
        return done
    with path.open("r+b") as file:
        for request, key in zip(requests, keys, strict=False):
            if not (line := file.readline()):
                break
            opening = _OPENING + key.encode()
            if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                file.truncate(file.tell() - len(line))
                break
            where = f"{path}:{len(done) + 1}"
            advice = f"choose another --output, or remove {path} to have it written again"
            if not line.startswith(opening):
                raise InputError(
                    f"{where} is not the answer to {request.where} "
                    "from this target with this max_new_tokens",
                    advice,
                )
            try:
                done.append(parse_row(line.decode(), request.where))
            except ValueError as error:
                raise InputError(f"{where}: {error}", advice) from None
    return done


def _respond(rows: Sequence[Row], target: Target, max_new_tokens: int) -> list[Row]:
    """Greedy responses, so that they are what speculative decoding verifies against."""
    tokenizer, context = target.tokenizer, target.config.max_position_embeddings
    prompts = {
        index: tokenizer.encode(
            target.chat.prompt(row.messages, row.where), add_special_tokens=False, verbose=False
        )
        for index, row in enumerate(rows)
        if row.messages
    }
    fitting = {index: ids for index, ids in prompts.items() if len(ids) < context}
    generated = _generate(list(fitting.values()), target, max_new_tokens)
    continuations = dict(zip(fitting, generated, strict=True))
    answered = list(rows)
    for index, prompt in prompts.items():
        if index not in fitting:
            log.notice(f"prepare: {rows[index].where} fills the target's context; left unanswered")
        ids = continuations.get(index, [])[: context - len(prompt)]
        end = next((n for n, token in enumerate(ids) if token in target.stop_ids), None)
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        messages = (*rows[index].messages, {"role": "assistant", "content": text})
        answered[index] = replace(rows[index], messages=messages, unfinished=end is None)
    return answered


def _generate(prompts: list[list[int]], target: Target, max_new_tokens: int) -> list[list[int]]:
    if not prompts:
        return []
    model, width = target.model, max(map(len, prompts))
    pad = target.stop_ids[0] if target.stop_ids else 0
    ids = torch.tensor([[pad] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=ids.device)
    # Replaced whole, or the model's own penalties and sampling would fill in what is not set.
    model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=target.stop_ids or None,
        pad_token_id=pad,
    )
    generated: list[list[int]] = model.generate(ids, attention_mask=mask)[:, width:].tolist()
    return generated
