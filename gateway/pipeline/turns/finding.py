"""Looks up the assistant's turns of a history."""

from collections.abc import Sequence
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.access.store import StoreUnavailableError
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel
from gateway.pipeline.turns.identity import Place, places_in, reasoning_of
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
        self._caller, self._is_small = caller, job.size <= _INLINE_BYTES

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
            values = await self._get([secret for secrets in wanted.values() for secret in secrets])
            found = {at: self._turn(at, [values[secret] for secret in secrets]) for at, secrets in wanted.items()}
            replies = await self._get([self.places[at].for_any_reply for at in found if found[at] is None])
        except StoreUnavailableError:
            return dict.fromkeys(wanted, "store_unavailable")
        return {at: turn or self._why_not(replies[self.places[at].for_any_reply]) for at, turn in found.items()}

    async def with_kept_turns(self) -> Conversation:
        if not (found := await self.find()):
            return self.conversation
        messages = [m | {"kept": found[at]} if at in found else m for at, m in enumerate(self.conversation.messages)]
        return replace(self.conversation, messages=messages)

    def _secrets(self) -> dict[int, list[bytes]]:
        self.places, messages = places_in(self.conversation, self.scope), self.conversation.messages
        return {at: self._secrets_of(at, messages[at]) for at in self.places if at < len(messages)}

    def _secrets_of(self, at: int, turn: Message) -> list[bytes]:
        place, writer = self.places[at], self.writer
        if self._is_continued(at):
            return [place.for_cut(writer, turn, reasoning_of(turn))]
        if "tool_calls" in turn:
            return [place.for_calls(writer, turn), place.for_turn(writer, turn, b"")]
        return [place.for_turn(writer, turn, reasoning_of(turn))]

    def _is_continued(self, at: int) -> bool:
        return self.conversation.continue_final_message and at == len(self.conversation.messages) - 1

    async def _get(self, secrets: Sequence[bytes]) -> dict[bytes, bytes | None]:
        distinct = list(dict.fromkeys(secrets))
        values = await self.store.get_many(self.owner, distinct) if distinct else []
        self._caller.hold(sum(map(len, filter(None, values))))
        return dict(zip(distinct, values, strict=True))

    def _turn(self, at: int, values: list[bytes | None]) -> KeptTurn | Miss | None:
        if not (value := values[0] or values[-1]):
            return None
        try:
            turn = _decode(value)
        except msgspec.MsgspecError:  # a later release wrote it
            return "unknown"
        messages = self.conversation.messages
        sent, is_by_ids = reasoning_of(messages[at]), len(values) > 1 and values[0]
        # Reasoning may quote instructions that another of the key's users had, so it is restored only under the same.
        if sent != turn.reasoning and (sent or not (is_by_ids or turn.context == self.places[at].context)):
            return "edited"
        if not self._is_continued(at):
            if turn.miss:
                return turn.miss
        elif self.model.needs_text and not self.model.prompter.vocabulary.is_text(turn.ids, is_whole=True):
            return "backend"
        neighbours = [message["role"] for message in (*messages[max(0, at - 1) : at], *messages[at + 1 : at + 2])]
        return "template" if not at or "assistant" in neighbours else turn

    def _why_not(self, writer: bytes | None) -> Miss:
        return "unknown" if writer is None else "edited" if writer == self.writer else "other_model"


async def with_history(
    job: ResolvedJob, model: ChatModel, target: Target, caller: Caller
) -> tuple[ResolvedJob, History | None]:
    """The job with the turns that were kept for it, and what its own reply is then kept by."""
    if not History.is_kept(job, model, caller):
        return job, None
    history = History(job, model, target.name, caller)
    conversation = await history.with_kept_turns()
    return job if conversation is job.input else replace(job, input=conversation), history
