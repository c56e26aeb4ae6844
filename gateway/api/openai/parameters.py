"""The parameters that all three generating endpoints share."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from gateway.api.http.parsing import Json, require_shallow
from gateway.api.openai.vllm import VllmParameters
from gateway.api.shapes import StopString, StopStrings
from gateway.types.errors import invalid
from gateway.types.generation import Sampling, Schema
from gateway.types.settings import Penalty, RepetitionPenalty, SamplingSettings, Share, Temperature, TopK

MAX_CHOICES = 128

Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Parameters(VllmParameters, kw_only=True):
    ignored: ClassVar[tuple[str, ...]] = (
        *("user", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )

    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop_loops: bool | None = None
    stop: StopString | StopStrings = ""

    @property
    def settings(self) -> SamplingSettings:
        return SamplingSettings(**{name: getattr(self, name) for name in SamplingSettings.__struct_fields__})

    def sampling(self, logprobs: int | None, schema: Schema | None = None, return_token_ids: bool = False) -> Sampling:
        return Sampling(
            seed=self.seed,
            logit_bias={_token_id(id_): bias for id_, bias in self.logit_bias.items()} if self.logit_bias else None,
            logprobs=logprobs,
            schema=schema,
            return_token_ids=return_token_ids,
        )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


def answer_schema(kind: str, schema: Json | None, place: str) -> Schema | None:
    if kind == "text":
        return None
    if kind == "json_object" and schema is None:
        return {"type": "object"}
    if schema is None:
        raise invalid(place, "is required when the type is json_schema", "missing_required_parameter")
    require_shallow(schema, place)
    return schema


def _token_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise invalid("logit_bias", "its keys must be token ids, and this is not one", quote=repr(text[:40]))
    return int(text)
