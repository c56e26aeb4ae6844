"""Says how a request differs from an earlier one that its client names, as Anthropic's and OpenAI's diagnostics do."""

from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from zlib import crc32

import msgspec
from msgspec import Struct

from gateway.access.caller import Caller
from gateway.access.store import StoreUnavailableError
from gateway.pipeline.turns.identity import meaning_of, reasoning_of
from gateway.types.conversation import Conversation, Message, identity_of, is_instruction
from gateway.types.job import Job, ResolvedJob
from gateway.types.turn import Comparison

_INLINE_BYTES = 2**19


class _Outline(Struct, tag_field="version", tag=1):
    """Checksums of a request's parts."""

    model: int
    tools: int
    system: int
    effort: int
    variables: int
    messages: list[tuple[int, int]]  # each with its size
    size: int  # of the tools and the system prompt
    tokens: int


async def compare(asked: Job, job: ResolvedJob, tokens: int, caller: Caller) -> Comparison | None:
    """Also keeps this request's outline for a later one."""
    store, record = caller.shared.turns, caller.record
    if not (store and store.is_on and job.exact_turns and isinstance(chat := job.input, Conversation)):
        return Comparison("unavailable") if asked.compare_with else None
    model = f"{record.served_name} {job.cache_salt}"
    now = await caller.run(lambda: _outline(chat, job, model, tokens), inline=job.size <= _INLINE_BYTES)
    owner = record.key or ""
    await store.put(owner, {_secret(owner, record.reply_id): msgspec.msgpack.encode(now)})
    if not asked.compare_with:
        return None
    with suppress(StoreUnavailableError, msgspec.MsgspecError):
        (found,) = await store.get_many(owner, [_secret(owner, asked.compare_with.rpartition("_")[2])])
        return _difference(msgspec.msgpack.decode(found, type=_Outline), now) if found else Comparison("not_found")
    return Comparison("unavailable")


def _secret(owner: str, reply_id: str) -> bytes:
    return sha256(msgspec.json.encode(["outline", owner, reply_id])).digest()


def _outline(chat: Conversation, job: ResolvedJob, model: str, tokens: int) -> _Outline:
    system = list(map(_content_of, takewhile(is_instruction, chat.messages)))
    messages = [(crc32(content), len(content)) for content in map(_content_of, chat.messages[len(system) :])]
    parts = [
        msgspec.json.encode(each) for each in (model, chat.tools, system, job.reasoning_effort, chat.template_kwargs)
    ]
    model_sum, tools, system_sum, effort, variables = map(crc32, parts)
    return _Outline(
        model_sum, tools, system_sum, effort, variables, messages, sum(map(len, [parts[1], *system])), tokens
    )


def _content_of(message: Message) -> bytes:
    if message["role"] == "assistant":
        return meaning_of(message) + reasoning_of(message)
    return f"{message['role']} {identity_of(message)}".encode()


def _difference(before: _Outline, now: _Outline) -> Comparison:
    for part in ("model", "tools", "system", "effort", "variables"):
        if getattr(before, part) != getattr(now, part):
            return Comparison(part, before.tokens, before.tokens)
    same = sum(takewhile(bool, (old == new for old, new in zip(before.messages, now.messages, strict=False))))
    if same == len(before.messages):
        return Comparison(None, 0, before.tokens)
    sizes = [size for _, size in before.messages]
    return Comparison(
        "messages", max(1, before.tokens * sum(sizes[same:]) // (before.size + sum(sizes))), before.tokens
    )
