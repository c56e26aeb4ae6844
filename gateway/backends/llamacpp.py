"""llama.cpp's `llama-server`, through /completion with ids in."""

import asyncio
import copy
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import PurePath
from typing import Any, Literal

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from gateway.backends.base import BackendContext, BackendError, BusyError, EngineInfo, Refusal, RejectedError
from gateway.backends.http import NoRouteError, error_for
from gateway.backends.keywords import ignored_keyword, lost_in_pasting
from gateway.backends.remote import ErrorEvent, RemoteBackend, Size, Tokens
from gateway.backends.remote_embeddings import embed
from gateway.grammar.schemas import BOUNDS, subschemas
from gateway.model.files import ModelFiles
from gateway.types.conversation import Conversation
from gateway.types.generation import Delta, Generation, Sampling, Schema
from gateway.types.pooling import Batch, Pooled

_RANDOM_SEED = 2**32 - 1
_EUCLIDEAN, _NO_NORM = 2, -1
_MAX_EVENT_CHARACTERS = 4096
_SHORTHANDS = {r"\d": "0-9", r"\w": "a-zA-Z0-9_"}


class _Settings(Struct):
    n_ctx: Size


class _Props(Struct):
    default_generation_settings: _Settings
    total_slots: Size | None = None
    model_path: str | None = None


class _Adapter(Struct):
    id: int
    path: str
    scale: float = 1.0


class _Rendered(Struct):
    prompt: str


class _Token(Struct):
    id: int
    logprob: float


class _Forced(Struct):
    completion_probabilities: list[_Token] = []


class _Timings(Struct):
    cache_n: int | None = None


class _Event(Struct, gc=False):
    content: str = ""
    tokens: tuple[int, ...] = ()
    tokens_predicted: int = 0
    tokens_evaluated: int | None = None
    stop: bool = False
    stop_type: Literal["eos", "word", "limit", "none"] | None = None
    timings: _Timings | None = None
    error: ErrorEvent | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class _Cache:
    """The server's KV cache. Its slots may share one, and nothing shows that until it is full and they all fail.

    From then on, a generation waits until the cache has room for all that it may write.
    """

    def __init__(self, props: _Props | None) -> None:
        self.props = props
        self.length = props.default_generation_settings.n_ctx if props else 0
        self._is_shared = False
        self._reserved = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def room_for(self, tokens: int) -> AsyncIterator[None]:
        async with self._turn:  # in order, or short ones would keep a long one waiting for ever
            while self._is_shared and self._reserved and self._reserved + tokens > self.length:
                self._freed.clear()
                await self._freed.wait()
            self._reserved += tokens
        try:
            yield
        except BackendError as error:
            if "Context size has been exceeded" not in error.detail:
                raise
            self._is_shared = True
            raise BusyError("the cache that llama-server's slots share is full") from None
        finally:
            self._reserved -= tokens
            self._freed.set()


class LlamaCppBackend(RemoteBackend):
    # Its stream has no event for a token that ends inside a character, so no id or logprob either.
    # Its frequency and presence penalties count the prompt too: not OpenAI's.
    unsupported = ("logprobs", "return_token_ids", "frequency_penalty", "presence_penalty")
    tasks = ("generate", "embed")  # it scores a pair without its token types
    forbids_tokens = True
    supported = ("typical_p", "choice", "grammar", "ignore_eos")
    load_gauges = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    adapter_fix = "Convert the adapter to GGUF, and start llama-server with --lora NAME.gguf."
    keeps_connections = False  # it announces keep-alive but closes after a stream, which would fail the next request

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._enforced: LRUCache[int, bool] = LRUCache(1024)  # by the hash of a schema or grammar
        self._cache = _Cache(None)
        self._loaded: list[_Adapter] = []
        self._adapter_ids: dict[str, int] = {}

    @classmethod
    def model_problem(cls, files: ModelFiles) -> str | None:
        if files.pooler and files.pooler.dense:
            return "a GGUF file may lack this model's Dense step, and nothing would show it"
        return super().model_problem(files)

    async def start(self) -> EngineInfo:
        props = await self.ask("/props", _Props)
        if props != self._cache.props:
            self._cache = _Cache(props)
        try:
            self._loaded = await self.ask("/lora-adapters", list[_Adapter])
        except NoRouteError:  # hidden by a proxy. A scale of 0 for the first turns them all off
            self._loaded = [_Adapter(0, "", 0)]
        if self.context.files.pooler and any(loaded.scale for loaded in self._loaded):
            raise BackendError("the server would apply an adapter to every embedding; start it without --lora")
        self._adapter_ids = {
            adapter.name: loaded.id
            for adapter in self.context.model.adapters
            for loaded in self._loaded
            if loaded.path == adapter.path or PurePath(loaded.path).name == f"{adapter.name}.gguf"
        }
        return EngineInfo(
            context_length=self._cache.length,
            slots=props.total_slots,
            source=props.model_path,
            adapters=frozenset(self._adapter_ids),
        )

    def _lora(self, adapter: str | None) -> dict[str, Any]:
        """Every adapter gets a scale, because a request that names none gets them all."""
        if adapter and adapter not in self._adapter_ids:
            raise BackendError(f"the server no longer has the adapter {adapter}")
        chosen = self._adapter_ids[adapter] if adapter else None
        scales = [{"id": each.id, "scale": float(each.id == chosen)} for each in self._loaded]
        return {"lora": scales} if scales else {}

    async def score(self, generation: Generation) -> list[float]:
        """It scores no prompt, so each token is forced in turn. The logprob that it reports is from before the bias."""
        ids, logprobs = generation.ids, []
        settings = {"n_predict": 1, "n_probs": 1, "temperature": 0} | self._lora(generation.adapter)
        for at in range(1, len(ids)):
            body = settings | {"prompt": ids[:at], "logit_bias": [[ids[at], 1000]]}
            forced = (await self.post("/completion", _Forced, body)).completion_probabilities
            if [token.id for token in forced] != [ids[at]]:
                raise RejectedError("it gave no logprob for a token that it was made to write")
            logprobs.append(forced[0].logprob)
        return logprobs

    async def tokenize(self, text: str) -> list[int]:
        return (await self.ask("/tokenize", Tokens, {"content": text})).tokens

    async def tokenize_chat(self, chat: Conversation) -> list[int] | None:
        if chat.tools:  # it writes them in ways of its own
            return None
        body = {"messages": chat.messages, "chat_template_kwargs": chat.template_kwargs}
        text = (await self.ask("/apply-template", _Rendered, body)).prompt  # without the BOS that it adds later
        return (await self.ask("/tokenize", Tokens, {"content": text, "add_special": True})).tokens

    def refusal(self, sampling: Sampling) -> Refusal | None:
        if sampling.grammar and not re.search(r"\broot\s*::=", sampling.grammar):
            return Refusal("grammar", "llamacpp reads only GBNF, with a rule named `root`")
        return super().refusal(sampling) or ignored_keyword(sampling.schema, "llamacpp", _ignored)

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        body = _body(generation, self._cache.length) | self._lora(generation.adapter)
        if "json_schema" in body and not await self._enforces(json_schema=body["json_schema"]):
            raise RejectedError("llama-server cannot build a grammar for the schema; its limits may be too large")
        if grammar := generation.sampling.grammar:
            # The client's grammar may allow the test's `x`, so the test puts a `y` before it.
            trial = re.sub(r"\broot\b", "root-given", grammar) + '\nroot ::= "y" root-given'
            if not await self._enforces(grammar=trial):
                raise RejectedError("llama-server cannot compile the grammar; look for left recursion or large counts")
        async with (
            self._cache.room_for(len(generation.ids) + generation.max_tokens),
            self.http.generation("/completion", body, generation.traceparent) as call,
        ):
            reported, special_ids = 0, self.context.vocabulary.special_ids
            ids: list[int] = []
            while True:
                for data in await call.events():
                    event = _decode_event(data)
                    if event.error:
                        raise error_for(event.error.code, "/completion", event.error.message.encode())
                    held = bool(ids)
                    ids += self._ids_of(event, event.tokens_predicted - reported - len(ids))
                    unreported = event.tokens_predicted - reported - len(ids)
                    if event.stop:
                        cached = event.timings.cache_n if event.timings else None
                        finish: Any = "length" if event.stop_type == "limit" else "stop"
                        yield Delta(ids, None, finish, event.tokens_evaluated, cached, unreported)
                        return
                    # What may be the last token waits for the closing event, which has the usage.
                    may_end = not (generation.stop_ids.isdisjoint(ids) and special_ids.isdisjoint(ids))
                    last = may_end or event.tokens_predicted >= generation.max_tokens
                    if held or not last:
                        yield Delta(ids, None, None, event.tokens_evaluated, None, unreported)
                        reported, ids = event.tokens_predicted, []

    async def pool(self, batch: Batch) -> Pooled:
        try:
            return await embed(self, batch, embd_normalize=_EUCLIDEAN if batch.normalize else _NO_NORM)
        except BackendError as error:
            if "physical batch size" in error.detail:  # a 500, which would cast doubt on a healthy replica
                raise RejectedError("an input is longer than llama-server's --ubatch-size", error) from None
            raise

    async def _enforces(self, **constraint: object) -> bool:
        """If a grammar does not compile, the server runs without one. So test whether a biased `x` gets through."""
        key = hash(msgspec.json.encode(constraint))
        if (enforced := self._enforced.get(key)) is None:
            letter = self.context.vocabulary.spell(b"x")
            body = {"prompt": letter, "n_predict": 1, "temperature": 0, **constraint}
            reply = await self.post("/completion", _Event, body | {"logit_bias": [[letter[0], 1000]]})
            enforced = self._enforced[key] = reply.content.strip() != "x"
        return enforced

    def _ids_of(self, event: _Event, count: int) -> list[int]:
        """A character of several tokens arrives with the last id alone. The others are spelt from its text."""
        if count <= len(event.tokens) or not event.content:
            return list(event.tokens)
        if len(event.content) > _MAX_EVENT_CHARACTERS:  # spelling it would hold up every other stream
            raise BackendError("an event has more text than its tokens can spell")
        vocabulary = self.context.vocabulary
        text, tail = event.content.encode(), vocabulary.join(event.tokens)
        if text.endswith(tail):
            return [*vocabulary.spell(text.removesuffix(tail)), *event.tokens]
        return vocabulary.spell(text)


def _body(generation: Generation, slot_length: int) -> dict[str, Any]:
    """All samplers are named, because the server's defaults for top_k, top_p and min_p are not neutral."""
    sampling = generation.sampling
    body: dict[str, Any] = {
        "prompt": generation.ids,
        "n_predict": generation.max_tokens,
        "stream": True,
        "return_tokens": True,
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p", "typ_p"],
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "typical_p": sampling.typical_p,
        "ignore_eos": sampling.ignore_eos,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": 0 if sampling.repetition_penalty == 1 else slot_length,  # newer builds refuse -1 for that
        "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
        "logit_bias": list((sampling.logit_bias or {}).items()),
    }
    if sampling.schema is not None:
        body["json_schema"] = _with_patterns_spelt_out(sampling.schema)
    elif sampling.choice:  # a JSON string is a literal of GBNF, but for these two escapes
        literals = (json.dumps(each, ensure_ascii=False) for each in sampling.choice)
        escapes = {r"\b": r"\x08", r"\f": r"\x0c"}
        body["grammar"] = "root ::= " + re.sub(r"\\.", lambda m: escapes.get(m[0], m[0]), " | ".join(literals))
    elif sampling.grammar:
        body["grammar"] = sampling.grammar
    return body


def _with_patterns_spelt_out(schema: Schema) -> Schema:
    """The server's grammar has no `\\d` or `\\w`, and few other escapes."""

    def spelt(match: re.Match[str]) -> str:
        inside = match[0].strip("[]")
        hyphen = "-" if re.search(r"^-|-$|\\-", inside) else ""  # literal only in the last place
        inside = re.sub(r"^-|\\?-$|\\-", "", inside)
        inside = re.sub(r"\\.", lambda escape: _SHORTHANDS.get(escape[0], escape[0][1]), inside)
        return f"[{inside}{hyphen}]"

    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        if "pattern" in part:
            part["pattern"] = re.sub(r"\[.*?\]|\\.", spelt, part["pattern"])
    return schema


def _ignored(part: Schema) -> Iterator[str]:
    yield from lost_in_pasting(part)
    if part.get("type") not in ("integer", ["integer", "null"]):
        yield from BOUNDS
    if not re.fullmatch(r"\^.*\$", str(part.get("pattern"))):
        yield "pattern"
    if "items" in part:
        yield "prefixItems"
    elif "prefixItems" not in part:
        yield from ("minItems", "maxItems")
