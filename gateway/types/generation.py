"""What an engine is asked to write, and what it sends back."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from gateway.types.image import Image
from gateway.types.notice import Notices

Schema = dict[str, Any]
_TextKind = Literal["regex", "choice", "grammar"]
_TEXT_KINDS: tuple[_TextKind, ...] = ("regex", "choice", "grammar")


class TextConstraint(Struct, frozen=True):
    kind: _TextKind  # the field of Sampling
    value: str | tuple[str, ...]


Constraint = Schema | TextConstraint


class Sampling(Struct, frozen=True, kw_only=True):
    """Every default is neutral. A backend sends what it takes to override the engine's own."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    typical_p: float = 1.0
    scaled_frequency_penalty: float = 0.0  # TGI's, which counts the prompt too and divides by the length
    watermark: bool = False
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # how many alternatives to give beside each chosen token
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    # At most one of these four:
    schema: Schema | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None  # GBNF or Lark
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: frozenset[int] = frozenset()
    return_token_ids: bool = False
    priority: int = 0  # the lowest goes first
    cache_salt: str | None = None  # in hex

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or bool(self.regex or self.choice or self.grammar)

    @property
    def constraint(self) -> Constraint | None:
        for kind in _TEXT_KINDS:
            if value := getattr(self, kind):
                return TextConstraint(kind, value)
        return self.schema

    def under(self, constraint: Constraint | None) -> "Sampling":
        """With this constraint in place of its own."""
        fields: dict[str, Any] = dict.fromkeys(("schema", *_TEXT_KINDS))
        if isinstance(constraint, TextConstraint):
            return replace(self, **fields | {constraint.kind: constraint.value})
        return replace(self, **fields | {"schema": constraint})

    def stop_ids(self, of_model: frozenset[int]) -> frozenset[int]:
        """The ids that end the reply."""
        return self.stop_token_ids if self.ignore_eos else of_model | self.stop_token_ids

    def changes_scores(self, parameters: Sequence[str]) -> bool:
        """Whether a grammar, the temperature or one of these makes the sampler's scores differ from the model's."""
        return self.is_constrained or self.temperature not in (0, 1) or any(map(self.uses, parameters))

    def uses(self, parameter: str) -> bool:
        if parameter in ("seed", "top_p", "top_k", "min_p", "typical_p") and self.temperature == 0:
            return False
        return bool(getattr(self, parameter) != getattr(_NEUTRAL, parameter))


_NEUTRAL = Sampling()


class Generation(Struct, frozen=True, kw_only=True):
    ids: list[int]
    max_tokens: int
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()  # the model's own. `Sampling.stop_ids` has those of the request
    images: tuple[Image, ...] = ()  # one for each placeholder in `ids`
    text: str | None = None  # given to backends that take text
    stop_strings: tuple[str, ...] = ()  # a hint: the gateway matches them itself
    streamed: bool = True  # False: nobody waits for single tokens, so one delta will do
    tokens_per_delta: int = 1  # of a stream. An engine may gather this many before it sends them
    adapter: str | None = None  # its name in the configuration
    traceparent: str | None = None


class Logprobs(Struct, frozen=True):
    chosen: float
    top: Sequence[tuple[int, float]] = ()


class Delta(Struct, frozen=True, gc=False):
    """One or more tokens, a stop token included. The last delta, and only that one, has `finish`."""

    ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish: Literal["stop", "length"] | None = None
    prompt_tokens: int | None = None  # the engine's own count, on whichever delta it is known
    cached_tokens: int | None = None
    unreported: int = 0  # tokens that the engine counted beyond `ids`
    notices: Notices = ()  # what the backend had to change while it wrote
    prompt_logprobs: list[Logprobs] | None = None  # with the first token: of each id of the prompt but its first
