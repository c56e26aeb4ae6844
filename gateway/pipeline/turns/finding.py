"""Looks up the assistant's turns of a history."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

import msgspec
from msgspec.structs import asdict, replace

from gateway.access.caller import Caller
from gateway.access.store import StoreUnavailableError
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel
from gateway.pipeline.turns.identity import Place, Trail, padding_of, reasoning_of
from gateway.pipeline.turns.resuming import MIN_MESSAGES, Lookup, Resumed, Resumption
from gateway.types.conversation import Conversation, Message
from gateway.types.job import JobOptions, ResolvedJob
from gateway.types.turn import KeptTurn, Miss

_INLINE_BYTES, _INLINE_RESUMED_BYTES = 2**19, 2**20
_decode = msgspec.msgpack.Decoder(KeptTurn).decode


class History:
    """One request's conversation, and what its key has kept for one model or adapter."""

    def __init__(self, job: JobOptions, model: ChatModel, name: str, caller: Caller) -> None:
        assert isinstance(job.input, Conversation) and caller.shared.turns is not None
        self.conversation, self.model, self.store = job.input, model, caller.shared.turns
        self.owner = caller.record.key or ""
        self.scope = sha256(f"turns 1 {job.sampling.cache_salt} {self.owner}".encode()).digest()
        self.writer = sha256(model.prompter.fingerprint + name.encode()).digest()
        self.places: dict[int, Place] = {}
        self._job, self._caller = job, caller

    @staticmethod
    def is_kept(job: JobOptions, model: ChatModel, caller: Caller) -> bool:
        store, prompter = caller.shared.turns, model.prompter
        is_chat = isinstance(job.input, Conversation) and prompter.splicer and not prompter.files.is_encoder_decoder
        return bool(is_chat and job.exact_turns and store and store.is_on)

    async def find(self, earlier: Lookup | None = None) -> Lookup:
        """`earlier` is that of a history with which this one begins. The store is asked about every turn."""
        is_small = self._job.size <= (_INLINE_RESUMED_BYTES if earlier else _INLINE_BYTES)
        extend = partial(self._extended, earlier)
        earlier, trail, wanted = extend() if is_small else await self._caller.run(extend)
        if not (secrets := earlier.secrets | wanted):
            return Lookup(trail)
        try:
            values = await self._get([*earlier.values, *(own[0] for own in wanted.values())])
            if not earlier.values.items() <= values.items():
                wanted = secrets
            values |= await self._get([each for own in wanted.values() if not values[own[0]] for each in own[1:]])
        except StoreUnavailableError:
            unread = dict.fromkeys((own[0] for own in secrets.values()), b"")  # no store gives that value
            return Lookup(trail, secrets, {**unread}, dict.fromkeys(secrets, "store_unavailable"))
        found = earlier.found | {at: self._turn(at, own, values) for at, own in wanted.items()}
        return Lookup(trail, secrets, values, found)

    def _extended(self, earlier: Lookup | None) -> tuple[Lookup, Trail, dict[int, tuple[bytes, ...]]]:
        """Where it began, the whole trail, and the secrets of the new turns."""
        earlier = earlier or Lookup(Trail(self.conversation, self.scope, self._job.reasoning_effort))
        messages = self.conversation.messages
        self.places = (trail := earlier.trail.through(messages)).places
        new = filter(self.places.__contains__, range(earlier.trail.length, len(messages)))
        wanted = {at: (*self._secrets_of(at, messages[at]), self.places[at].for_any_reply) for at in new}
        return earlier, trail, wanted

    def _secrets_of(self, at: int, turn: Message) -> tuple[bytes, ...]:
        """The surest first."""
        place, writer = self.places[at], self.writer
        if self._is_continued(at):
            return place.for_cut(writer, turn, reasoning_of(turn))
        by_content = place.for_turn(writer, turn, reasoning_of(turn))
        return (place.for_calls(writer, turn), *by_content) if "tool_calls" in turn else by_content

    def _is_continued(self, at: int) -> bool:
        return self.conversation.continue_final_message and at == len(self.conversation.messages) - 1

    async def _get(self, secrets: Sequence[bytes]) -> dict[bytes, bytes | None]:
        distinct = list(dict.fromkeys(secrets))
        values = await self.store.get_many(self.owner, distinct) if distinct else []
        self._caller.hold(sum(map(len, filter(None, values))))
        return dict(zip(distinct, values, strict=True))

    def _turn(self, at: int, secrets: tuple[bytes, ...], values: dict[bytes, bytes | None]) -> KeptTurn | Miss:
        if not (value := next(filter(None, map(values.get, secrets[:-1])), None)):
            writer = values[secrets[-1]]
            return "unknown" if writer is None else "edited" if writer == self.writer else "other_model"
        try:
            turn = _decode(value)
        except msgspec.MsgspecError:  # a later release wrote it
            return "unknown"
        if self._is_edited(at, turn):
            return "edited"
        if not self._is_continued(at):
            if turn.miss:
                return turn.miss
        elif self.model.needs_text and not self.model.prompter.vocabulary.is_text(turn.ids, is_whole=True):
            return "backend"
        messages = self.conversation.messages
        neighbours = [message["role"] for message in (*messages[max(0, at - 1) : at], *messages[at + 1 : at + 2])]
        return "template" if not at or "assistant" in neighbours else turn

    def _is_edited(self, at: int, turn: KeptTurn) -> bool:
        message, unfinished = self.conversation.messages[at], list(self._job.unfinished_ids)
        # Reasoning may quote what the client has since taken out of the history.
        may_restore = turn.context.startswith(self.places[at].history)
        if (sent := reasoning_of(message)) != turn.reasoning and (sent or not may_restore):
            return True
        if unfinished and self._is_continued(at) and turn.ids[-len(unfinished) :] != unfinished:
            return True
        pairs = zip(padding_of(message), turn.padding, strict=True)
        return bool(message["content"].strip()) and any(space not in own for space, own in pairs)


async def with_history(
    job: ResolvedJob, model: ChatModel, target: Target, caller: Caller
) -> tuple[ResolvedJob, History | None]:
    """The job with the turns that were kept for it, and what its own reply is then kept by."""
    if not isinstance(chat := job.input, Conversation):
        return job, None
    history = resumption = None
    if len(chat.messages) >= MIN_MESSAGES:
        resume = partial(_resumption, job, chat, model, target, caller)
        resumption = await caller.run(resume, inline=job.size <= _INLINE_RESUMED_BYTES)
    if History.is_kept(job, model, caller):
        history = History(job, model, target.name, caller)
        lookup = await history.find(resumption.lookup if resumption else None)
        if found := lookup.found:
            messages = [m | {"kept": found[at]} if at in found else m for at, m in enumerate(chat.messages)]
            chat = replace(chat, messages=messages)
    if resumption:
        caller.hold(job.size)  # it has a copy of the messages
        resumption.lookup = lookup if history else None
        chat = Resumed(**asdict(chat), resumption=resumption)
    return job if chat is job.input else replace(job, input=chat), history


def _resumption(
    job: ResolvedJob, chat: Conversation, model: ChatModel, target: Target, caller: Caller
) -> Resumption | None:
    if chat.continue_final_message or chat.messages[-1]["role"] == "assistant" or chat.image_parts:
        return None
    whose = caller.record.key, job.sampling.cache_salt, target.name, model.prompter.abridger.identity
    settings = job.reasoning_effort, job.template_defaults, chat.add_generation_prompt
    with suppress(OverflowError):  # an integer of more than 64 bits
        return Resumption(caller.shared.checkpoints, chat, (whose, settings))
    return None
