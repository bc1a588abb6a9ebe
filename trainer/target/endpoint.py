"""Asking an OpenAI-compatible server for a response. The `openai` client does the retrying."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from trainer.config.settings import Settings
from trainer.data.rows import Message, Row, parse_row
from trainer.data.tool_calls import with_arguments, with_ids
from trainer.data.traffic import CUT_OFF, REASONING
from trainer.target.api_key import ApiKey
from trainer.utils import log
from trainer.utils.errors import BadRow, InputError, TrainerError, missing_packages, one_line
from trainer.utils.files import digest

_KEPT = ("content", "tool_calls", *REASONING)
_CHECK_URL = "--endpoint takes the server's base URL, such as http://gpu.example.com:8000/v1"
_QUOTED_CHARACTERS = 400
_CONNECT_SECONDS = 10
# Fewer for the list of models, which comes first, so that a mistyped URL is reported soon.
_FIRST_RETRIES = 3


class Endpoint:
    """A connection to `settings.endpoint`, for use in `async with`."""

    def __init__(self, settings: Settings) -> None:
        try:
            from openai import AsyncOpenAI, Timeout
        except ImportError:
            raise missing_packages("prepare --endpoint", ["openai"]) from None
        self._settings, self._key = settings, ApiKey.of_environment()
        self._model = settings.endpoint_model
        self._client = AsyncOpenAI(
            base_url=settings.endpoint,
            # The client demands one, and a server without keys ignores it.
            api_key=self._key.value or "none",
            timeout=Timeout(settings.endpoint_timeout, connect=_CONNECT_SECONDS),
        )

    async def __aenter__(self) -> "Endpoint":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def model(self) -> str:
        """The name of the model to ask: the one that was set, the target's, or the only one."""
        if self._model is None:
            log.notice(f"prepare: asking {self._settings.endpoint} which models it serves")
            listing = await self._request("/models")
            try:
                names = [str(model["id"]) for model in listing["data"]]
            except (KeyError, TypeError):
                raise self._not_openai("/models", listing) from None
            if self._settings.target not in names and len(names) != 1:
                raise InputError(
                    f"{self._settings.endpoint} does not serve {self._settings.target}, "
                    f"but {self._quoted(names)}",
                    "name the one that is the target with --endpoint-model",
                )
            self._model = names[0] if len(names) == 1 else self._settings.target
        return self._model

    async def answer(self, row: Row, number: int) -> Row:
        """Add the server's response to a conversation, which is row `number` of the data."""
        settings = self._settings
        # The stored row keeps the tools as they are sent, since they are a part of the prompt.
        tools = [t if "function" in t else {"type": "function", "function": t} for t in row.tools]
        body = {
            "model": await self.model(),
            "messages": [_as_sent(turn) for turn in with_ids(row.messages)],
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
        }
        if tools:
            body["tools"] = tools
        if settings.temperature:
            # One for each row, so that repeated prompts get different responses.
            body["seed"] = int(digest([settings.seed, number]), 16) % 2**31
        if settings.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
        completion = await self._complete(body, row)
        try:
            choice = completion["choices"][0]
            kept = {k: v for k, v in choice["message"].items() if k in _KEPT and v}
            unfinished = choice.get("finish_reason") in CUT_OFF
        except (AttributeError, LookupError, TypeError):
            raise self._not_openai("/chat/completions", completion) from None
        turns = (*row.messages, {"role": "assistant", "content": ""} | kept)
        answered = replace(row, messages=turns, unfinished=unfinished, tools=tuple(tools))
        try:
            return parse_row(self._key.hidden_in_data(answered.to_json()), row.where)
        except ValueError as error:
            reason = self._quoted(str(error))
            raise BadRow(f"{row.where}: the server's response is unusable: {reason}") from None

    async def _complete(self, body: dict[str, Any], row: Row) -> Any:
        try:
            return await self._request("/chat/completions", body, row)
        except BadRow:
            if not self._settings.skip_bad:
                raise
        # A skipped row is never asked again, so it must also fail while the server works.
        probe = {key: value for key, value in body.items() if key != "tools"}
        probe |= {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        await self._request("/chat/completions", probe)
        return await self._request("/chat/completions", body, row)

    async def _request(self, path: str, body: Any = None, row: Row | None = None) -> Any:
        import openai

        retries = self._settings.endpoint_retries
        retries = retries if body else min(retries, _FIRST_RETRIES)
        tries = f"in {log.count(retries + 1, 'attempt')}"
        send = partial(self._client.post, body=body) if body else self._client.get
        try:
            text = await send(path, cast_to=str, options={"max_retries": retries})
        except openai.APIStatusError as error:
            raise self._refusal(path, error.status_code, error.response.text, row, tries) from None
        except openai.APITimeoutError:
            raise TrainerError(
                f"{self._settings.endpoint} timed out, {tries}",
                "if the URL is right, raise --endpoint-timeout or lower --endpoint-requests; "
                "the same command continues",
            ) from None
        except openai.APIConnectionError as error:
            raise TrainerError(
                f"no connection to {self._settings.endpoint}, {tries}: "
                f"{self._quoted(str(error.__cause__) or 'it was dropped')}",
                "check the URL and that the server is running; the same command continues",
            ) from None
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self._not_openai(path, text) from None

    def _refusal(
        self, path: str, status: int, text: str, row: Row | None, tries: str
    ) -> TrainerError:
        cause = f"{self._settings.endpoint}{path} answered {status}"
        said = self._quoted(text)
        if status in (401, 403):
            state = "holds a key that it refuses" if self._key.value else "is not set"
            return InputError(f"{cause}: {said}", f"set OPENAI_API_KEY, which {state}")
        if row and status in (400, 413, 422):
            return BadRow(f"{row.where}: {cause}: {said}", "correct the row or the settings")
        if row and status == 500 and self._settings.skip_bad:
            # llama.cpp answers so when its template or its parser fails on one row.
            return BadRow(f"{row.where}: {cause}, {tries}: {said}")
        if status in (408, 409, 429) or status >= 500:
            advice = (
                "see the server's log, or lower --endpoint-requests; the same command continues"
            )
            if row and status == 500:
                advice += f"\n  if only {row.where} fails, pass --bad-rows skip"
            return TrainerError(f"{cause}, {tries}: {said}", advice)
        return InputError(f"{cause}: {said}", f"{_CHECK_URL}, and --endpoint-model a model of it")

    def _not_openai(self, path: str, answer: Any) -> InputError:
        return InputError(
            f"{self._settings.endpoint}{path} does not answer as OpenAI's API does: "
            f"{self._quoted(answer)}",
            _CHECK_URL,
        )

    def _quoted(self, answer: Any) -> str:
        """What the server said, on one short line. The key is hidden before the line is cut."""
        text = self._key.hidden_in(answer if isinstance(answer, str) else json.dumps(answer))
        printable = (c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS])
        return one_line("".join(printable))


def _as_sent(turn: Message) -> Message:
    """A turn without the keys that a strict server refuses, and with arguments as JSON text."""
    sent = {k: v for k, v in turn.items() if k in ("role", "content", "name", "tool_call_id")}
    if reasoning := next(filter(None, map(turn.get, REASONING)), None):
        # llama.cpp and SGLang read the first, and vLLM the second.
        sent |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if isinstance(calls := turn.get("tool_calls"), list) and calls:
        sent["tool_calls"] = [_call_as_sent(with_arguments(call, as_text=True)) for call in calls]
    return sent


def _call_as_sent(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    function = call.get("function") or {key: call.get(key) for key in ("name", "arguments")}
    return {"id": call["id"], "type": "function", "function": function}
