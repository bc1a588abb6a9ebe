"""Having a server answer many rows at once, and writing the responses in the rows' order."""

import asyncio
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from trainer.config.settings import Settings
from trainer.data import response_file
from trainer.data.response_file import Keyed
from trainer.data.rows import Row
from trainer.target.api_key import ApiKey
from trainer.target.endpoint import Endpoint
from trainer.utils import log
from trainer.utils.errors import BadRow

# Rows held in memory for each request in flight, so that a long response keeps no other waiting.
_ROWS_AHEAD = 16
_NO_RESPONSE = {"role": "assistant", "content": ""}


def fetch_responses(rows: Iterable[Row], total: int, settings: Settings, to: Path) -> None:
    # Not the URL: a server that is started again may have another address.
    asked = ["endpoint", settings.target, settings.max_new_tokens, settings.thinking]
    asked += settings.sampling_key
    done, requests = response_file.unanswered(to, rows, asked)
    if done < total:
        asyncio.run(_fetch(requests, done, total, settings, to))


async def _fetch(
    requests: Iterator[Keyed], done: int, total: int, settings: Settings, to: Path
) -> None:
    in_flight = asyncio.Semaphore(settings.endpoint_requests)
    pending: deque[asyncio.Task[Keyed]] = deque()
    refused = unfinished = 0

    async def answer(key: str, row: Row, number: int) -> Keyed:
        nonlocal refused, unfinished
        if not row.messages:
            return key, row
        try:
            async with in_flight:
                row = await endpoint.answer(row, number)
        except BadRow as refusal:
            if not settings.skip_bad:
                raise
            refused += 1
            log.notice(f"prepare: {refusal.cause}; left unanswered")
            return key, replace(row, messages=(*row.messages, _NO_RESPONSE), unfinished=True)
        unfinished += row.unfinished
        return key, row

    async with Endpoint(settings) as endpoint:
        model = ApiKey.of_environment().hidden_in(await endpoint.model())
        log.notice(f"prepare: the server's {model} answers {log.count(total - done, 'row')}")
        numbered, throttle = enumerate(requests, done), log.Throttle()
        try:
            while True:
                room = _ROWS_AHEAD * settings.endpoint_requests - len(pending)
                for number, (key, row) in itertools.islice(numbered, room):
                    pending.append(asyncio.create_task(answer(key, row, number)))
                if not pending:
                    break
                await asyncio.wait([pending[0]], timeout=1)
                if ready := list(itertools.takewhile(_succeeded, pending)):
                    response_file.append(to, [pending.popleft().result() for _ in ready])
                    done += len(ready)
                elif pending[0].done():
                    pending[0].result()
                throttle.notice(f"prepare: {done} of {total} rows are in {to}")
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
    if unfinished:
        log.notice(f"prepare: {log.count(unfinished, 'response')} stopped at the length limit")
    if refused:
        log.notice(
            f"prepare: the server refused {log.count(refused, 'row')}, which train will drop"
        )


def _succeeded(task: "asyncio.Task[Keyed]") -> bool:
    return task.done() and task.exception() is None
