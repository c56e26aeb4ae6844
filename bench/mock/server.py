"""The mock's process: `python -m bench.mock.server PORT...`. It runs on uvicorn, as `vllm serve` does."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from functools import cache, lru_cache
from typing import Any

import msgspec
import uvicorn
from msgspec import Raw, Struct

from bench.agent import agent_reply_to
from bench.mock.prefix_cache import PrefixCache
from bench.mock.slots import Slots
from bench.mock.wire import Answer, Json
from bench.text import END_OF_TURN, MODEL, Written, encode, reply_to, tokenizer

Send = Callable[[Json], Awaitable[None]]
CONTEXT_TOKENS = 131_072
_SERVED = os.environ.get("MOCK_MODEL", MODEL)  # any other is the agent's
_reply_to = reply_to if _SERVED == MODEL else agent_reply_to
# What the gateway's check of the weights asks of a model.
_CONTINUATIONS = {"Thursday,": " Friday", "May,": " June", "six,": " seven"}
_GRAMMAR_PROBE, _GRAMMAR_ANSWER = '"required":["probe"]', '{"probe": "ok"}'  # and its check of grammars
_TAIL_BYTES = 400  # of a list of ids: enough to hold the end of the last message
_encode_turn = lru_cache(50_000)(encode)


class Behaviour(Struct, frozen=True, kw_only=True):
    reply_tokens: int = 32
    token_seconds: float = 0  # a change reaches the streams that are running
    cache_tokens: int = 0  # of each replica's prefix cache; 0: none is simulated
    prefill_seconds: float = 0  # for each prompt token that is not cached
    slots: int = 0  # of each replica; 0: there is no limit


class Tally(Struct):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    busy_seconds: float = 0  # summed over requests


class _Message(Struct):
    role: str
    content: str | None = None


class _Request(Struct):
    model: str = MODEL
    messages: list[_Message] = []
    prompt: Raw = Raw()  # left unparsed, so that ids cost the mock no more than text does
    echo: bool = False
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    stream_interval: int = 1
    structured_outputs: dict[str, str] | None = None


class Replicas:
    """An ASGI application in which each port is one replica."""

    def __init__(self, ports: list[int]) -> None:
        self._ports = ports
        self._tallies = {port: Tally() for port in ports}
        self._running = dict.fromkeys(ports, 0)
        self._slots = {port: Slots(0) for port in ports}
        self._behave(msgspec.json.decode(os.environ.get("MOCK_BEHAVIOUR", "{}"), type=Behaviour))

    def _behave(self, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._caches = {port: PrefixCache(behaviour.cache_tokens) for port in self._ports}
        for slots in self._slots.values():
            slots.resize(behaviour.slots)

    async def __call__(self, scope: Json, receive: Callable[[], Awaitable[Json]], send: Send) -> None:
        body = await read_body(receive)
        port = scope["server"][1]
        match scope["path"]:
            case "/v1/chat/completions" | "/v1/completions" if self._behaviour.slots:
                request = msgspec.json.decode(body, type=_Request)
                generating = asyncio.create_task(self._generate_in_turn(port, request, send))
                await receive()  # until the reply has ended, or its client has left
                generating.cancel()
            case "/v1/chat/completions" | "/v1/completions":
                self._running[port] += 1
                try:
                    await self._generate(port, msgspec.json.decode(body, type=_Request), send)
                finally:
                    self._running[port] -= 1
            case "/metrics":
                await send({"type": "http.response.start", "status": 200})
                unlimited = f"vllm:num_requests_running {self._running[port]}\n"
                page = self._slots[port].gauges() if self._behaviour.slots else unlimited
                await send({"type": "http.response.body", "body": page.encode()})
            case "/health":
                await respond(send, None)
            case "/version":
                await respond(send, {"version": "0.33.0"})
            case "/v1/models":
                model = {"id": _SERVED, "object": "model", "created": 0, "owned_by": "vllm", "root": _SERVED}
                await respond(send, {"object": "list", "data": [model | {"max_model_len": CONTEXT_TOKENS}]})
            case "/tokenize":
                ids = encode(msgspec.json.decode(body)["prompt"], _SERVED)
                await respond(send, {"count": len(ids), "max_model_len": CONTEXT_TOKENS, "tokens": ids})
            case "/mock/behave":
                self._behave(msgspec.json.decode(body, type=Behaviour))
                await respond(send, None)
            case "/mock/take-tallies":
                tallies, self._tallies = self._tallies, {port: Tally() for port in self._ports}
                await respond(send, list(tallies.values()))
            case _:
                await respond(send, {"detail": "Not Found"}, 404)

    async def _generate_in_turn(self, port: int, request: _Request, send: Send) -> None:
        async with self._slots[port].hold():
            await self._generate(port, request, send)

    async def _generate(self, port: int, request: _Request, send: Send) -> None:
        started, behaviour = time.monotonic(), self._behaviour
        if request.echo:
            return await self._score(port, request, send)
        message = _last_message(request)
        if ids := _reply_to_probe(request, message):
            probed = Written(ids, [tokenizer(_SERVED).decode([id_]) for id_ in ids], ["content"] * len(ids))
            answer = Answer(request.model, probed, _estimated_tokens(request), request.prompt)
            return await (
                self._stream(send, answer, request, started) if request.stream else respond(send, answer.whole())
            )

        written = _reply_to(message, behaviour.reply_tokens).after(_tokens_written(request))
        if behaviour.cache_tokens:
            prompt = _prompt_ids(request)
            prompt_tokens, cached = len(prompt), self._caches[port].serve(prompt, written.ids)
        else:
            prompt_tokens, cached = _estimated_tokens(request), 0
        prefill = (prompt_tokens - cached) * behaviour.prefill_seconds
        duration = prefill + (len(written.ids) - 1) * behaviour.token_seconds
        tally = self._tallies[port]
        tally.requests += 1
        tally.prompt_tokens += prompt_tokens
        tally.cached_tokens += cached
        tally.busy_seconds += duration

        echo = None if request.messages else Raw(b"null") if _is_text(request) else request.prompt
        answer = Answer(request.model, written, prompt_tokens, echo)
        if request.stream:
            return await self._stream(send, answer, request, started + prefill)
        await _sleep_until(started + duration)
        return await respond(send, answer.whole())

    async def _score(self, port: int, request: _Request, send: Send) -> None:
        """The replicas agree, but not to the last digit, as real ones do not."""
        count = _estimated_tokens(request)
        logprobs = [None, *[-0.5 - port / 1e7] * count]
        top = [None, *({"token_id:0": each} for each in logprobs[1:])]
        choice = {"token_ids": [0], "finish_reason": "length"}
        reply = {
            "choices": [choice | {"logprobs": {"token_logprobs": logprobs, "top_logprobs": top}}],
            "usage": {"prompt_tokens": count},
        }
        if not request.stream:
            return await respond(send, reply)
        await send({"type": "http.response.start", "status": 200})
        events = b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode(reply)
        return await send({"type": "http.response.body", "body": events})

    async def _stream(self, send: Send, answer: Answer, request: _Request, first_token: float) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with_usage = bool((request.stream_options or {}).get("include_usage"))
        for at, events in enumerate(answer.steps(with_usage, request.stream_interval)):
            await _sleep_until(first_token + at * self._behaviour.token_seconds)
            for event in events:
                data = b"data: %b\n\n" % msgspec.json.encode(event)
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n", "more_body": True})
        await send({"type": "http.response.body"})


def _reply_to_probe(request: _Request, message: str) -> list[int] | None:
    if request.structured_outputs and _GRAMMAR_PROBE in request.structured_outputs["structural_tag"]:
        return encode(_GRAMMAR_ANSWER, _SERVED)
    if request.messages or len(request.prompt) >= _TAIL_BYTES // 4:
        return None
    return next((encode(word, _SERVED) for end, word in _CONTINUATIONS.items() if message.endswith(end)), None)


def _is_text(request: _Request) -> bool:
    return memoryview(request.prompt)[:1] == b'"'


def _last_message(request: _Request) -> str:
    """Its end, at least."""
    if request.messages:
        return request.messages[-1].content or ""
    if _is_text(request):
        return msgspec.json.decode(request.prompt, type=str)
    tail = bytes(request.prompt)[-_TAIL_BYTES:].strip(b"[]").split(b",")[1:]
    text: str = tokenizer(_SERVED).decode([int(id_) for id_ in tail], skip_special_tokens=False)
    return text.rsplit(END_OF_TURN, 1)[0].rpartition("<|im_start|>user\n")[2].removesuffix("\n</tool_response>")


def _tokens_written(request: _Request) -> int:
    """A resumed stream has the start of its reply at the end of its prompt."""
    _, found, reply = bytes(memoryview(request.prompt)[-_TAIL_BYTES:]).rpartition(_reply_opening())
    return reply.count(b",") if found else 0


@cache
def _reply_opening() -> bytes:
    return b"," + msgspec.json.encode(encode("<|im_start|>assistant\n", _SERVED)).strip(b"[]")


def _estimated_tokens(request: _Request) -> int:
    """Exact for ids. Encoding a chat here would take a core from the process that is being measured."""
    if request.messages:
        return sum(len(message.content or "") for message in request.messages) // 4
    return bytes(request.prompt).count(b",") + 1


def _prompt_ids(request: _Request) -> list[int]:
    """A chat that begins with a system message gets the ids that SmolLM2's template gives it."""
    if _is_text(request):  # only the trace sends text, and each of its words is one token
        return list(map(hash, _last_message(request).split()))
    if not request.messages:
        return msgspec.json.decode(request.prompt, type=list[int])
    turns = [f"<|im_start|>{message.role}\n{message.content}{END_OF_TURN}\n" for message in request.messages]
    ids: list[int] = []
    for turn in (*turns, "<|im_start|>assistant\n"):
        ids += _encode_turn(turn)
    return ids


async def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        await asyncio.sleep(seconds)


async def read_body(receive: Callable[[], Awaitable[Json]]) -> bytes:
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    return b"".join(part.get("body", b"") for part in parts)


async def respond(send: Send, content: object, status: int = 200) -> None:
    body = b"" if content is None else msgspec.json.encode(content)
    headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    ports = [int(port) for port in sys.argv[1:]]
    _reply_to("", 64)  # builds the pool of replies before anything is timed
    config = uvicorn.Config(
        Replicas(ports), lifespan="off", log_level="warning", backlog=4096, timeout_graceful_shutdown=1
    )
    uvicorn.Server(config).run([socket.create_server(("127.0.0.1", port)) for port in ports])
