"""An engine that speaks `vllm serve`'s protocol and writes what it is told to.

It is for faults, and for output that a small model cannot write.
"""

import asyncio
import json
import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from aiohttp import web
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from gateway.verify.adapters import TEXTS as ADAPTER_PROBES
from tests.support.needs import SMOLLM2

# What the gateway's weights check asks of a model.
CONTINUATIONS = {"Thursday,": " Friday", "May,": " June", "six,": " seven"}
APART = 0.25  # a delay after which the gateway has read one token before the next comes
SCORED_WORDS = "ferry left late"  # from the chat of its agreement check
PROBE_ANSWER = '{"probe": "ok"}'  # all that the schema of its grammar check allows


@dataclass
class Script:
    reply: str | list[int] = "Hello."
    ends: bool = True  # with the end token; False repeats the reply until the limit
    delay: float = 0  # before each token
    fault: str | None = None  # "die", "hang", "close" (a clean end with no last event) or "error"
    fault_after: int = 0  # tokens
    status: int = 200
    miscount: int = 0  # added to the prompt count
    cached_tokens: int | None = 0
    logprob: float = -0.5  # of each token
    raw: Iterable[bytes] | None = None  # the body, piece by piece, in place of a well-formed reply


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


async def send_raw(request, script):
    response = web.StreamResponse(status=script.status)
    await response.prepare(request)
    with suppress(ConnectionError):
        for piece in script.raw:
            await response.write(piece)
            await asyncio.sleep(script.delay)
    return response


def is_grammar_probe(body):
    tag = body.get("structured_outputs", {}).get("structural_tag")
    schema = tag or json.dumps(body.get("json_schema") or body.get("parameters", {}).get("grammar"), separators=",:")
    return '"required":["probe"]' in schema


@cache
def load_tokenizer(source):
    path = Path(source) / "tokenizer.json" if Path(source).is_dir() else hf_hub_download(source, "tokenizer.json")
    return Tokenizer.from_file(str(path))


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def in_background(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class ScriptedEngine:
    """`script` is a Script, or a function from the request's body to one. `requests` leaves out the probes.

    `grammar_script` answers the probe of the grammar check. With `grammars=False` that is free text.
    """

    def __init__(
        self, tokenizer=SMOLLM2, *, end="<|im_end|>", context=8192, host="127.0.0.1", port=0, grammars=True, tls=None
    ):
        self.tokenizer = load_tokenizer(str(tokenizer))
        self.end_id = self.tokenizer.token_to_id(end)
        self.context, self.host, self.port = context, host, port
        self.tls = tls
        self.script = Script()
        self.grammar_script = Script(PROBE_ANSWER) if grammars else Script()
        self.grammar_probes = []
        self.frozen = False  # no generation answers, though /health does
        self.health_hangs = False
        self.metrics_page = ""
        self.slots = None  # a Slots, for an engine that runs only so many at once and reports its load
        self.started = []  # the bodies that got a slot, probes too
        self.adapters = []
        self.adapter_script = lambda name: Script(logprob=-1.5 if name in self.adapters else -0.5)  # for their probes
        self.scoring_script = Script()  # its `logprob` stands for the weights
        self.probes_wait = False  # as behind other requests in a full engine
        self.requests, self.headers = [], []
        self.running = self.most_running = 0
        self._runner = None
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://{self.host}:{self.port}"

    def backend(self, **settings):
        return {"type": "vllm-http", "url": self.url, **settings}

    def say(self, reply, **settings):
        self.script = Script(reply, **settings)

    def going_on_with(self, text):
        """A script that writes what the assistant's turn still lacks of `text`, to the byte."""

        def script(body):
            spelt = "".join(map(self.tokenizer.id_to_token, body["prompt"]))
            written = spelt.rpartition("assistantĊ")[2]
            whole = "".join(self.tokenizer.encode(text, add_special_tokens=False).tokens)
            assert whole.startswith(written)
            return Script([token.id for token in self.tokenizer.model.tokenize(whole[len(written) :])])

        return script

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.requests[-1]["prompt"], skip_special_tokens=False)

    def start(self):
        in_background(self._start())

    def stop(self):
        """As a killed process would: every connection breaks."""
        in_background(self._stop())

    def _routes(self):
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.post("/tokenize", self._tokenize),
            web.post("/v1/completions", self._complete),
        ]

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.add_routes(self._routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=4096, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]

    async def _stop(self):
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _health(self, _):
        while self.health_hangs:
            await asyncio.sleep(0.05)
        return web.Response()

    async def _metrics(self, _):
        return web.Response(text=self.slots.gauges() if self.slots else self.metrics_page)

    async def _models(self, _):
        adapters = [{"id": name, "parent": "scripted", "max_model_len": None} for name in self.adapters]
        return web.json_response({"data": [{"id": "scripted", "max_model_len": self.context}, *adapters]})

    async def _tokenize(self, request):
        if "prompt" not in (body := await request.json()):
            return web.Response(status=400, text="it has no chat template")
        return web.json_response({"tokens": self.encode(body["prompt"])})

    def _script_for(self, request, body):
        tail = self.tokenizer.decode(body["prompt"][-4:])
        if body["max_tokens"] <= 4 and (word := next((w for end, w in CONTINUATIONS.items() if tail.endswith(end)), 0)):
            return Script(word, fault="hang" if self.probes_wait else None)
        if body.get("echo") and SCORED_WORDS in self.tokenizer.decode(body["prompt"]):
            return self.scoring_script
        if body.get("logprobs") == 5 and self.tokenizer.decode(body["prompt"]) in ADAPTER_PROBES:
            return self.adapter_script(body["model"])
        if is_grammar_probe(body):
            self.grammar_probes.append(body)
            return self.grammar_script
        self.requests.append(body)
        self.headers.append(dict(request.headers))
        return self.script(body) if callable(self.script) else self.script

    async def _complete(self, request):
        body = await request.json()
        script = self._script_for(request, body)
        if script.raw:
            return await send_raw(request, script)
        if script.status != 200:
            return web.json_response({"error": {"message": "scripted", "code": script.status}}, status=script.status)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            async with self.slots.hold() if self.slots else nullcontext():
                self.started.append(body)
                return await self._follow(script, request, body)
        except ConnectionError:  # the gateway has read enough
            return web.Response()
        finally:
            self.running -= 1

    async def _follow(self, script, request, body):
        limit = body["max_tokens"]
        ids = self.encode(script.reply) if isinstance(script.reply, str) else script.reply
        ids = ([*ids, self.end_id] if script.ends else ids * (limit // len(ids) + 1))[:limit]
        finish = "stop" if ids[-1] == self.end_id else "length"
        usage = {"prompt_tokens": len(body["prompt"]) + script.miscount, "completion_tokens": len(ids)}
        usage["prompt_tokens_details"] = {"cached_tokens": script.cached_tokens}
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        if streamed := body.get("stream"):
            await response.prepare(request)

        async def send(data):
            if streamed:
                await response.write(event(data))

        for at, id_ in enumerate(ids):
            fault = script.fault if at == script.fault_after else None
            while self.frozen or fault == "hang":
                await asyncio.sleep(0.05)
            if fault == "error":
                await send({"error": {"message": "scripted", "code": 500}})
            if fault == "die":
                await asyncio.sleep(0.02)  # so that what was written is read
                request.transport.abort()
            if fault:
                return response
            if script.delay:
                await asyncio.sleep(script.delay)
            await send({"choices": [_choice([id_], finish if at == len(ids) - 1 else None, body, script, at)]})
        if not streamed:
            return web.json_response({"choices": [_choice(ids, finish, body, script)], "usage": usage})
        await send({"choices": [], "usage": usage})
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def _choice(ids, finish, body, script, earlier=0):
    choice = {"text": "", "token_ids": ids, "finish_reason": finish}
    if body.get("logprobs") is not None:
        first, scored = ([None], body["prompt"][1:] + ids) if body.get("echo") and not earlier else ([], ids)
        ranks = range(max(1, body["logprobs"]))
        top = [{f"token_id:{id_ + rank}": script.logprob - rank for rank in ranks} for id_ in scored]
        choice["logprobs"] = {"token_logprobs": first + [script.logprob] * len(scored), "top_logprobs": first + top}
    return choice
