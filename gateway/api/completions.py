"""/v1/completions"""

import codecs
from collections import defaultdict
from typing import Any, ClassVar

from gateway.api.parameters import MAX_CHOICES, Alternatives, Choices, Parameters, TokenLimit
from gateway.api.parsing import Json, convert, parse_body
from gateway.api.wire import ChoicesReply, Reply, ending, token_text
from gateway.errors import invalid, unsupported
from gateway.job import Job, Texts
from gateway.output.parts import Text, TokenLogprob, Update


class _Request(Parameters, kw_only=True):
    refused: ClassVar[dict[str, tuple[object, str]]] = {
        "echo": (False, "the gateway does not repeat or score a prompt"),
        "suffix": ("", "write the model's own fill-in-the-middle markers into `prompt`"),
    }

    prompt: str | list[Any]
    max_tokens: TokenLimit | None = None  # not OpenAI's 16
    n: Choices = 1
    logprobs: Alternatives | None = None
    return_token_ids: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None
    echo: Any = None
    suffix: Any = None


def translate(body: bytes, request_id: str) -> tuple[Job, Reply]:
    request = parse_body(body, _Request)
    request.require_supported()
    if request.best_of not in (None, 1, request.n):
        raise unsupported("best_of", "the gateway does not rank choices; use `n` with `logprobs`")
    prompts = _prompts(request.prompt)
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("prompt", f"prompts times `n` may be at most {MAX_CHOICES}")
    job = Job(
        model=request.model,
        input=Texts(prompts, request.add_special_tokens),
        size=len(body),
        sampling=request.sampling(request.logprobs, return_token_ids=request.return_token_ids),
        max_tokens=request.max_tokens,
        choices_per_prompt=request.n,
        stop_strings=request.stop_strings,
        streamed=request.stream,
        prompt_parameter="prompt",
    )
    return job, _CompletionsReply(request_id, request)


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    return convert(prompt, list[str | list[int]], "prompt")


class _Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._length = 0

    def of(self, token: TokenLogprob) -> int:
        start = self._length
        self._length += len(self._decode(token.data))
        return start


class _CompletionsReply(ChoicesReply):
    def __init__(self, request_id: str, request: _Request) -> None:
        super().__init__(f"cmpl-{request_id}", "text_completion", request.model, request.include_usage)
        self._with_ids = request.return_token_ids
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def whole_choice(self, update: Update) -> Json:
        text = "".join([part.text for part in update.parts if isinstance(part, Text)])
        choice = {"index": update.choice, "text": text, "logprobs": self._logprobs(update)} | ending(update)
        return choice | {"token_ids": update.ids, "prompt_token_ids": update.prompt_ids} if self._with_ids else choice

    def events(self, update: Update) -> bytes:
        has_news = update.parts or update.logprobs or update.finish or self._with_ids
        return self.chunk(self.whole_choice(update)) if has_news else b""

    def _logprobs(self, update: Update) -> Json | None:
        if (tokens := update.logprobs) is None:
            return None
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{token_text(t): t.logprob for t in (*token.alternatives, token)} for token in tokens],
            "text_offset": [self._offsets[update.choice].of(token) for token in tokens],
        }
