"""Looks up the assistant's turns of a history."""

from collections.abc import Sequence
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.access.store import StoreUnavailableError
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel
from gateway.pipeline.turns.identity import Place, padding_of, places_in, reasoning_of
from gateway.types.conversation import Conversation, Message
from gateway.types.job import JobOptions, ResolvedJob
from gateway.types.turn import KeptTurn, Miss

_INLINE_BYTES = 2**19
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
        self.prompt_checksum = 0
        self._job, self._caller, self._is_small = job, caller, job.size <= _INLINE_BYTES

    @staticmethod
    def is_kept(job: JobOptions, model: ChatModel, caller: Caller) -> bool:
        store, prompter = caller.shared.turns, model.prompter
        is_chat = isinstance(job.input, Conversation) and prompter.splicer and not prompter.files.is_encoder_decoder
        return bool(is_chat and job.exact_turns and store and store.is_on)

    async def find(self) -> dict[int, KeptTurn | Miss]:
        """By the index of each of the assistant's messages."""
        wanted = self._secrets() if self._is_small else await self._caller.run(self._secrets)
        if not wanted:
            return {}
        try:
            values = await self._get([secrets[0] for secrets in wanted.values()])
            rest = [at for at, secrets in wanted.items() if not values[secrets[0]]]
            values |= await self._get(
                [each for at in rest for each in (*wanted[at][1:], self.places[at].for_any_reply)]
            )
        except StoreUnavailableError:
            return dict.fromkeys(wanted, "store_unavailable")
        return {at: self._turn(at, secrets, values) for at, secrets in wanted.items()}

    async def with_kept_turns(self) -> Conversation:
        if not (found := await self.find()):
            return self.conversation
        messages = [m | {"kept": found[at]} if at in found else m for at, m in enumerate(self.conversation.messages)]
        return replace(self.conversation, messages=messages)

    def _secrets(self) -> dict[int, tuple[bytes, ...]]:
        messages = self.conversation.messages
        self.places = places_in(self.conversation, self.scope, self._job.reasoning_effort)
        return {at: self._secrets_of(at, messages[at]) for at in self.places if at < len(messages)}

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
        if not (value := next(filter(None, map(values.get, secrets)), None)):
            writer = values[self.places[at].for_any_reply]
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
    if not History.is_kept(job, model, caller):
        return job, None
    history = History(job, model, target.name, caller)
    conversation = await history.with_kept_turns()
    return job if conversation is job.input else replace(job, input=conversation), history
