"""A stand-in for Text Generation Inference 3.3, quirks included. tests/backends/test_tgi_server.py holds it to TGI."""

import asyncio
import itertools
import json
import math
import random
from contextlib import aclosing

import msgspec
from aiohttp import web

from gateway.verify.adapters import TEXTS as ADAPTER_PROBES
from tests.support.needs import SMOLLM2
from tests.support.scripted import (
    CONTINUATIONS,
    SCORED_WORDS,
    Script,
    ScriptedEngine,
    is_grammar_probe,
    load_tokenizer,
    send_raw,
)
from tests.support.tgi_rules import Limits, Request, TgiError, check_parameters, grammar_regex, invalid, round_length


class TgiServer(ScriptedEngine):
    """Follows `script` as ScriptedEngine does, or with `model=True` runs SmolLM2 in nf4.

    While it runs, `use_tokenizer` swaps a tokenizer, and `prefill`, `healthy` and `limits` can be set.
    With the fixture `tgi_outlines` as `outlines`, grammars are compiled by TGI's own library. A regex in
    `broken_grammars` raises in the shard, whatever it is.
    A script's status 422, 424, 429 or 500 is TGI's error of that status. `requests` leaves out the probes.
    """

    def __init__(
        self,
        tokenizer=SMOLLM2,
        *,
        end="<|im_end|>",  # what a script ends with
        eos=None,  # what the shard stops at, if that is another token
        model=False,
        prefill=True,  # --enable-prefill-logprobs
        api_key=None,
        context=8192,
        port=0,
        grammars=True,  # False: it takes a grammar and ignores it
        grammar_support=True,  # False: --disable-grammar-support
        **limits,
    ):
        self.use_tokenizer(tokenizer)
        self.eos_id = self.shard.token_to_id(eos or end)
        self.prefill, self.api_key, self.healthy, self.grammars = prefill, api_key, True, grammars
        self.limits = Limits(**{"max_total_tokens": context, "max_input_tokens": context - 1} | limits)
        self.shard_inputs = []  # the ids that the weights got, for each round of each request
        self.tokens_made = 0
        self.grammar_support, self.outlines, self.broken_grammars = grammar_support, None, set()
        self.batch_errors = []  # each has failed every request that was running
        self._model = None
        if model:
            from tests.support import tgi_model

            tgi_model.load_model()
            self._model = tgi_model
        super().__init__(tokenizer, end=end, context=context, port=port, grammars=grammars)

    def use_tokenizer(self, source, *, router=True, shard=True):
        """The router counts and answers /tokenize. The shard tokenizes again, for the weights."""
        if router:
            self.router = load_tokenizer(str(source))
        if shard:
            self.shard = self.tokenizer = load_tokenizer(str(source))
            self._special = {id_ for id_, token in self.shard.get_added_tokens_decoder().items() if token.special}

    def backend(self, **settings):
        return {"type": "tgi", "url": self.url, **settings}

    def recite(self, ids, **settings):
        """Writes these ids, from wherever the prompt leaves off. The prompt of the first request has none of them."""
        first = len(self.requests)

        def script(body):
            start, inputs = self.requests[first]["inputs"], body["inputs"]
            opening = self.shard.encode(start).ids

            def text_with(count):
                return self.shard.decode(opening + ids[:count], False)

            given = self.shard.decode(self.shard.encode(inputs).ids, False)
            near = len(self.shard.encode(inputs).ids) - len(opening)
            counts = sorted(range(max(0, near - 40), near + 40), key=lambda count: abs(count - near))
            return Script(ids[next(count for count in counts if text_with(count) == given) :], **settings)

        self.script = script

    @property
    def last_prompt(self):
        return self.requests[-1]["inputs"]

    async def _start(self):
        app = web.Application(client_max_size=2_000_000)
        app.router.add_get("/health", self._health)
        app.router.add_get("/info", self._info)
        app.router.add_post("/tokenize", self._tokenize)
        for path in ("/", "/generate", "/generate_stream"):
            app.router.add_post(path, self._generate)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port).start()
        self.port = self._runner.addresses[0][1]

    async def _health(self, _):
        unhealthy = {"error": "unhealthy", "error_type": "healthcheck"}
        return web.Response() if self.healthy else web.json_response(unhealthy, status=503)

    async def _info(self, _):
        about = {"model_id": SMOLLM2, "router": "text-generation-router", "version": "3.3.6-dev0"}
        about |= dict.fromkeys(("model_sha", "model_pipeline_tag", "sha", "docker_label"))
        about |= {"validation_workers": 2, "max_client_batch_size": 4}
        return web.json_response(about | msgspec.to_builtins(self.limits))

    async def _read(self, http):
        """These errors are plain text, on the streaming route too."""
        if self.api_key and http.headers.get("authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized(text="")
        if http.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="Expected request with `Content-Type: application/json`")
        try:
            return msgspec.json.decode(await http.read(), type=Request)
        except msgspec.ValidationError as error:
            text = f"Failed to deserialize the JSON body into the target type: {error}"
            raise web.HTTPUnprocessableEntity(text=text) from None
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=f"Failed to parse the request body as JSON: {error}") from None

    async def _tokenize(self, http):
        text = (await self._read(http)).inputs
        encoding = self.router.encode(text)  # with the BOS, whatever the client asks
        starts = [0, *itertools.accumulate(len(character.encode()) for character in text)]
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return web.json_response(
            [{"id": id_, "text": text[a:b], "start": starts[a], "stop": starts[b]} for id_, (a, b) in pairs]
        )

    def _script_for(self, http, request, body):
        given = request.parameters
        if given.max_new_tokens == 1 and (given.decoder_input_details or SCORED_WORDS in request.inputs):
            return Script()
        if (given.max_new_tokens or 5) <= 4:
            for end, word in CONTINUATIONS.items():
                if request.inputs.endswith(end):
                    return Script(word)
        if given.max_new_tokens == 1 and given.top_n_tokens == 5 and request.inputs in ADAPTER_PROBES:
            return Script(logprob=-1.5 if body["parameters"].get("adapter_id") in self.adapters else -0.5)
        if is_grammar_probe(body):
            self.grammar_probes.append(body)
            return self.grammar_script
        self.requests.append(body)
        self.headers.append(dict(http.headers))
        return self.script(body) if callable(self.script) else self.script

    async def _generate(self, http):
        request = await self._read(http)
        streamed = http.path == "/generate_stream" or (http.path == "/" and request.stream)
        script = self._script_for(http, request, await http.json())
        if script.raw:
            return await send_raw(http, script)
        async with aclosing(self._events(http, request, script, streamed)) as events:
            return await (self._stream if streamed else self._whole)(http, request, events)

    async def _stream(self, http, request, events):
        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(http)
        try:
            async for event in events:
                if not request.parameters.details:
                    event["details"] = None
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        except TgiError as error:
            await response.write(f"data: {json.dumps(error.body)}\n\n".encode())
        except ConnectionError:
            pass
        return response

    async def _whole(self, http, request, events):
        try:
            events = [event async for event in events]
            if not events or events[-1]["details"] is None:
                raise _SCRIPTED_ERRORS[500](False)
        except TgiError as error:
            return web.json_response(error.body, status=error.status)
        reply, details, given = (
            {"generated_text": events[-1]["generated_text"]},
            events[-1]["details"],
            request.parameters,
        )
        headers = {"x-prompt-tokens": str(details.pop("input_length")), "x-generated-tokens": str(len(events))}
        if given.details or given.decoder_input_details:
            details["prefill"] = await self._prefill(request) if given.decoder_input_details and self.prefill else []
            details["tokens"] = [event["token"] for event in events]
            if given.top_n_tokens:
                details["top_tokens"] = [event["top_tokens"] for event in events]
            reply["details"] = details
        return web.json_response([reply] if http.path == "/" else reply, headers=headers)

    async def _prefill(self, request):
        ids = self._shard_ids(request.inputs, request.parameters)
        rest = await asyncio.to_thread(self._model.prefill_logprobs, ids) if self._model else [-0.5] * len(ids)
        pairs = zip(ids, [None, *rest], strict=False)
        return [{"id": id_, "text": self.shard.decode([id_], False), "logprob": logprob} for id_, logprob in pairs]

    def _shard_ids(self, text, given):
        return self.shard.encode(text).ids[-(given.truncate or self.limits.max_input_tokens) :]

    def _count(self, text, given):
        return min(len(self.router.encode(text).ids), given.truncate or math.inf)

    async def _events(self, http, request, script, streamed):
        if self.running >= self.limits.max_concurrent_requests:
            raise _SCRIPTED_ERRORS[429](streamed)
        if script.status != 200:
            raise _SCRIPTED_ERRORS[script.status](streamed)
        check_parameters(request, self.limits, streamed)
        if request.parameters.grammar and not self.grammar_support:
            raise invalid("grammar is not supported")
        batch = len(self.batch_errors)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            async for event in self._rounds(request, script):
                fault = script.fault if event["index"] == script.fault_after + 1 else None
                while self.frozen or fault == "hang":
                    await asyncio.sleep(0.05)
                if fault == "error":
                    raise _SCRIPTED_ERRORS[424](streamed)
                if fault == "die":
                    await asyncio.sleep(0.02)  # so that what was written is read
                    http.transport.abort()
                if fault:
                    return
                await asyncio.sleep(script.delay)
                if self.batch_errors[batch:]:
                    raise self.batch_errors[batch]
                self.tokens_made += 1
                yield event
        finally:
            self.running -= 1

    async def _rounds(self, request, script):
        """Each round's text is added to the prompt, which is tokenized again. The budget is checked between rounds."""
        given, written, index = request.parameters, "", 0
        input_length = self._count(request.inputs, given)
        length = round_length(input_length, given.max_new_tokens, self.limits)
        budget = given.max_new_tokens or self.limits.max_total_tokens - input_length
        regex = self._compiled(given.grammar) if self.grammars and given.grammar else None
        seed = random.getrandbits(63) if given.seed is None else given.seed
        scripted = None if self._model else self._scripted_tokens(script, given)
        while length:
            prompt = self._shard_ids(request.inputs + written, given)
            self.shard_inputs.append(prompt)
            tokens = scripted or self._model.model_tokens(prompt, given, regex, seed)
            async for event, finish, text in self._round(prompt, tokens, length, given):
                index += 1
                event |= {"index": index, "generated_text": None, "details": None}
                if finish:
                    written += text
                    again = finish == "length" and index < budget
                    length = self._next_length(request.inputs + written, given) if again else 0
                if finish and not length:
                    event["generated_text"] = (request.inputs if given.return_full_text else "") + written
                    event["details"] = {"finish_reason": finish, "generated_tokens": index}
                    event["details"]["seed"] = seed if given.samples else None
                    event["details"]["input_length"] = input_length + script.miscount
                yield event

    def _compiled(self, grammar):
        regex = grammar_regex(grammar, self.outlines.to_regex) if self.outlines else grammar_regex(grammar)
        try:
            if regex in self.broken_grammars:
                raise ValueError("The vocabulary does not allow us to build a sequence that matches the input")
            if self.outlines:
                self.outlines.index(regex)
        except ValueError as error:
            self.batch_errors.append(_shard_error(error))
            raise self.batch_errors[-1] from None
        return regex

    def _next_length(self, text, given):
        try:
            return round_length(self._count(text, given), given.max_new_tokens, self.limits)
        except TgiError:
            return 0

    async def _round(self, prompt, tokens, length, given):
        ids, shown, text, finish = prompt[-1:], 1, "", None
        start = 0  # of the tokens that give the next ones their context
        while not finish:
            try:
                id_, logprob, top = await anext(tokens)
            except ValueError as error:
                raise _shard_error(error) from None
            ids.append(id_)
            if piece := self._new_text(ids[start:shown], ids[start:], skip_special=False):
                start, shown = shown, len(ids)
            text += piece
            if len(ids) > length:
                finish = "length"  # even on an EOS
            elif id_ == self.eos_id:
                finish = "eos_token"
            elif text.endswith(tuple(given.stop)):  # so a stop that ends inside a token is missed
                finish = "stop_sequence"
            event = {"token": self._token(id_, logprob, piece)}
            if top:
                event["top_tokens"] = [self._token(each, p, self.shard.decode([each], False)) for each, p in top]
            yield event, finish, finish and self._new_text(ids[:1], ids, skip_special=True)

    def _new_text(self, before, after, skip_special):
        old, new = (self.shard.decode(ids, skip_special) for ids in (before, after))
        return "" if new.endswith("\ufffd") else new[len(old) :]

    def _token(self, id_, logprob, text):
        logprob = logprob if math.isfinite(logprob) else None
        return {"id": id_, "text": text, "logprob": logprob, "special": id_ in self._special}

    async def _scripted_tokens(self, script, given):
        ids = self.encode(script.reply) if isinstance(script.reply, str) else script.reply
        for id_ in itertools.cycle([*ids, self.end_id] if script.ends else ids):
            yield id_, script.logprob, [(id_ + rank, script.logprob - rank) for rank in range(given.top_n_tokens or 0)]


def _shard_error(cause):
    return TgiError(424, "generation", f"Request failed during generation: Server error: {cause}")


_SCRIPTED_ERRORS = {
    422: lambda _: TgiError(422, "validation", "Input validation error: scripted"),
    424: lambda _: _shard_error("CUDA out of memory"),
    429: lambda _: TgiError(429, "overloaded", "Model is overloaded"),
    500: lambda streamed: TgiError(500, "incomplete_generation" + "_stream" * streamed, "Incomplete generation"),
}
