"""The values that a request may set, and that a model's or an alias's defaults may set in its place."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Temperature = Annotated[float, Meta(ge=0, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=10)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TokenLimit = Annotated[int, Meta(ge=1, le=2**63 - 1)]
ReasoningLimit = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]  # the lowest goes first, as in vLLM
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class SamplingSettings(Struct, frozen=True, kw_only=True):
    """As somebody gave them. None leaves the value to the defaults, and a neutral value overrides those."""

    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None


class NamedSchema(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """As in a chat request."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("`json_schema` goes with `type: json_schema`, and with no other")

    @property
    def schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None
