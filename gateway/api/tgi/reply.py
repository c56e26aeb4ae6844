"""A reply as TGI writes it: token by token, with the stop sequence kept and special tokens left out of the text."""

import math
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from gateway.api.http.parsing import Json
from gateway.api.http.wire import event
from gateway.api.protocol import Reply
from gateway.api.tgi.errors import tgi_error
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError
from gateway.types.job import Usage
from gateway.types.update import Finish, TokenLogprob, Update

_NO_TOKEN = TokenLogprob(0, b"", "", True, math.nan)  # for a last event when the engine ended with no token


class ReplyOptions(Struct, frozen=True):
    prefix: str  # of `generated_text`
    seed: int | None
    with_details: bool
    with_top_tokens: bool
    in_array: bool


class TgiReply(Reply):
    def __init__(self, record: RequestRecord, options: ReplyOptions) -> None:
        self._record, self._options = record, options
        self._sent: list[TokenLogprob] = []
        self._last: tuple[TokenLogprob, Finish] | None = None  # its event needs the usage

    def headers(self, usage: Usage) -> dict[str, str]:
        return {"x-prompt-tokens": str(usage.prompt_tokens), "x-generated-tokens": str(usage.completion_tokens)}

    def whole(self, updates: list[Update], usage: Usage) -> object:
        if len(updates) > 1:
            updates = sorted(updates, key=_mean_logprob, reverse=True)
        details, *others = map(self._sequence, updates)
        reply: Json = {name: details.pop(name) for name in ("generated_text", "truncation") if name in details}
        if self._options.with_details:
            if not others:  # a hosted model's pieces may be several tokens each
                details["generated_tokens"] = usage.completion_tokens
            reply["details"] = details | ({"best_of_sequences": others} if others else {})
        reply |= self._record.notices_field
        return [reply] if self._options.in_array else reply

    def _sequence(self, update: Update) -> Json:
        assert update.finish is not None
        tokens = _tokens_of(update, [])
        prefill = [{"id": each.id, "text": each.text, "logprob": each.logprob} for each in update.prompt or ()]
        sequence = self._text(tokens, update.finish) | self._details(update.finish, len(tokens))
        sequence |= {"prefill": prefill, "tokens": [_token(token) for token in tokens]}
        return sequence | ({"top_tokens": list(map(_top_tokens, tokens))} if self._options.with_top_tokens else {})

    def events(self, update: Update) -> bytes:
        tokens = _tokens_of(update, self._sent)
        if update.finish:
            self._last = tokens.pop() if tokens else _NO_TOKEN, update.finish
        return b"".join([event(self._next_event(token)) for token in tokens])

    def last_events(self, usage: Usage) -> bytes:
        assert self._last is not None
        token, finish = self._last
        last = self._next_event(token) | self._text(self._sent, finish)
        if self._options.with_details:
            last["details"] = self._details(finish, usage.completion_tokens) | {"input_length": usage.prompt_tokens}
        return event(last | self._record.notices_field)

    def error_event(self, error: ApiError) -> bytes:
        return event(tgi_error(error)[1])

    def _next_event(self, token: TokenLogprob) -> Json:
        self._sent.append(token)
        body = {"index": len(self._sent), "token": _token(token), "generated_text": None, "details": None}
        return body | {"top_tokens": _top_tokens(token)} if self._options.with_top_tokens else body

    def _text(self, tokens: list[TokenLogprob], finish: Finish) -> Json:
        text = self._options.prefix + "".join([token.text for token in tokens if not token.is_special])
        return {"generated_text": text} | ({"truncation": finish.truncation} if finish.truncation else {})

    def _details(self, finish: Finish, count: int) -> Json:
        reason = "length" if finish.reason == "length" else "stop_sequence" if finish.stop_string else "eos_token"
        return {"finish_reason": reason, "generated_tokens": count, "seed": self._options.seed}


def _tokens_of(update: Update, earlier: list[TokenLogprob]) -> list[TokenLogprob]:
    """The update's tokens, including the end token. Where a stop sequence ends inside a token, its text is cut."""
    tokens, finish = list(update.logprobs or ()), update.finish
    if finish and finish.end_token:
        tokens.append(finish.end_token)
    elif finish and finish.stop_string and tokens:
        _, _, excess = "".join([token.text for token in earlier + tokens]).partition(finish.stop_string)
        tokens[-1] = replace(tokens[-1], text=tokens[-1].text.removesuffix(excess))
    return tokens


def _mean_logprob(update: Update) -> float:
    return fmean([token.logprob for token in _tokens_of(update, [])] or [-math.inf])


def _token(token: TokenLogprob) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.is_special}


def _top_tokens(token: TokenLogprob) -> list[Json]:
    return [_token(other) for other in token.alternatives]
