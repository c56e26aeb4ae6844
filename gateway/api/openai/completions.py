"""/v1/completions"""

import codecs
import math
from collections import defaultdict
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from gateway.api.http.parsing import Json, convert
from gateway.api.openai.parameters import MAX_CHOICES, Choices, Parameters
from gateway.api.openai.wire import ChoicesReply, ending, token_fields, token_text
from gateway.api.protocol import Reply
from gateway.api.shapes import Alternatives
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import invalid, unsupported
from gateway.types.job import Job, Texts
from gateway.types.update import Text, TokenLogprob, Update


class CompletionRequest(Parameters, kw_only=True):
    api = "completions"
    ignored = (*Parameters.ignored, "metadata", "store")
    refused: ClassVar[dict[str, tuple[object, str]]] = {
        "prompt_logprobs": (None, "use `echo` with `logprobs`"),
    }

    prompt: str | list[Any]
    suffix: str = ""
    max_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None  # not OpenAI's 16
    echo: bool = False
    n: Choices = 1
    logprobs: Alternatives | None = None
    return_token_ids: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None

    def to_job(self, size: int) -> Job:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "the gateway does not rank choices; use `n` with `logprobs`")
        prompts = _prompts(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"prompts times `n` may be at most {MAX_CHOICES}")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in prompts)):
            raise invalid("suffix", "needs a `prompt` that is text, and no `echo`")
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "must be at least 1, or 0 with `echo`")
        sampling = self.sampling(self.logprobs, return_token_ids=self.return_token_ids)
        job = Job(
            model=self.model,
            input=Texts(prompts, self.add_special_tokens, suffix=self.suffix),
            size=size,
            settings=self.settings,
            sampling=replace(sampling, prompt_logprobs=self.logprobs) if self.echo else sampling,
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,  # no engine writes less
            echoes_prompt=self.echo,
            choices_per_prompt=self.n,
            stop_strings=self.stop_strings,
            stop_loops=self.stop_loops,
            streamed=self.stream,
            prompt_parameter="prompt",
        )
        return self.extend(job)

    def new_reply(self, record: RequestRecord) -> Reply:
        return _CompletionsReply(record, self)


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    return convert(prompt, list[str | list[int]], "prompt")


class _Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self, start: int = 0) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._length = start

    def of(self, token: TokenLogprob) -> int:
        start, self._length = self._length, self._length + len(self._decode(token.data))
        return max(0, start)


class _CompletionsReply(ChoicesReply):
    def __init__(self, record: RequestRecord, request: CompletionRequest) -> None:
        super().__init__(record, "cmpl-", "text_completion", request.model, request.include_usage)
        self._with_ids = request.return_token_ids
        self._echoes, self._only_echoes = request.echo, request.max_tokens == 0
        self._prompts = (
            [prompt for prompt in _prompts(request.prompt) for _ in range(request.n)] if request.echo else []
        )
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def whole_choice(self, update: Update) -> Json:
        if self._echoes:
            update = self._echoed(update)
        text = "".join([part.text for part in update.parts if isinstance(part, Text)])
        choice = {"index": update.choice, "text": text, "logprobs": self._logprobs(update)} | ending(update)
        return choice | token_fields(update) | {"prompt_token_ids": update.prompt_ids} if self._with_ids else choice

    def events(self, update: Update) -> bytes:
        has_news = update.parts or update.logprobs or update.finish or update.prompt or self._with_ids
        return self.chunk(self.whole_choice(update)) if has_news else b""

    def _echoed(self, update: Update) -> Update:
        """With the prompt before the reply, and the end token after it: scorers count their tokens from the end."""
        parts, tokens, prompt = update.parts, update.logprobs, update.prompt or []
        if self._only_echoes:
            parts, tokens = [], None if tokens is None else []
        elif tokens is not None and update.finish and update.finish.end_token:
            tokens = [*tokens, update.finish.end_token]
        if prompt:
            given = self._prompts[update.choice]
            text = given if isinstance(given, str) else "".join([token.text for token in prompt])
            spelt = b"".join([token.data for token in prompt]).decode(errors="replace")
            self._offsets[update.choice] = _Offsets(len(text) - len(spelt))  # an added BOS is not in the text
            parts = [Text(text), *parts]
        return replace(update, parts=parts, logprobs=None if tokens is None else prompt + tokens)

    def _logprobs(self, update: Update) -> Json | None:
        if (tokens := update.logprobs) is None:
            return None
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if math.isnan(token.logprob) else _top_logprobs(token) for token in tokens],
            "text_offset": [self._offsets[update.choice].of(token) for token in tokens],
        }


def _top_logprobs(token: TokenLogprob) -> Json:
    return {token_text(each): each.logprob for each in (*token.alternatives, token)}
