"""Shapes that OpenAI's routes share: choices, usage and logprobs."""

import time
from abc import abstractmethod

from gateway.api.http.parsing import Json
from gateway.api.http.wire import event
from gateway.api.protocol import Reply
from gateway.telemetry.record import RequestRecord
from gateway.types.job import Usage
from gateway.types.update import TokenLogprob, Update


def logprob_body(token: TokenLogprob) -> Json:
    return _one_logprob(token) | {"top_logprobs": [_one_logprob(other) for other in token.alternatives]}


def _one_logprob(token: TokenLogprob) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.data)}


def token_text(token: TokenLogprob) -> str:
    """A part of a character is shown as \\xe7, which keeps different tokens apart."""
    return token.data.decode(errors="backslashreplace")


class ChoicesReply(Reply):
    """What the chat and the completions endpoint have in common."""

    def __init__(self, record: RequestRecord, id_prefix: str, kind: str, model: str, include_usage: bool) -> None:
        self._record, self._include_usage = record, include_usage
        self._id, self._kind, self._created, self._model = id_prefix + record.reply_id, kind, int(time.time()), model

    def _body(self, choices: list[Json], **fields: object) -> Json:
        head = {"id": self._id, "object": self._kind, "created": self._created, "model": self._model}
        return head | {"system_fingerprint": self._record.fingerprint, "choices": choices, **fields}

    @abstractmethod
    def whole_choice(self, update: Update) -> Json: ...

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        return self._body(list(map(self.whole_choice, updates)), usage=_usage(usage), **self._record.notices_field)

    def chunk(self, choice: Json, **fields: object) -> bytes:
        if choice["finish_reason"]:  # it may be the last
            fields |= self._record.notices_field
        return event(self._body([choice], **fields, **({"usage": None} if self._include_usage else {})))

    def last_events(self, usage: Usage) -> bytes:
        totals = (
            event(self._body([], usage=_usage(usage), **self._record.notices_field)) if self._include_usage else b""
        )
        return totals + b"data: [DONE]\n\n"


def ending(update: Update) -> Json:
    finish = update.finish
    if finish is None:
        return {"finish_reason": None}
    fields: Json = {"finish_reason": finish.reason, "stop_reason": finish.requested_stop}
    return fields | {"truncation": finish.truncation} if finish.truncation else fields


def token_fields(update: Update) -> Json:
    """For `return_token_ids`. The runs that the gateway wrote count from the start of the choice."""
    fields: Json = {"token_ids": update.ids}
    if update.id_logprobs is not None:
        fields["token_logprobs"] = update.id_logprobs
    if update.finish and update.finish.tokens:
        fields["inserted_tokens"] = update.finish.tokens.inserted
    return fields


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {} if usage.cached_tokens is None else {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
