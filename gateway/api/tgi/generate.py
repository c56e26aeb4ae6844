"""/generate, /generate_stream, and / which does either."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from gateway.api.http.parsing import Json, convert, without_nulls
from gateway.api.http.unread import ReadAs, ReadIf, where
from gateway.api.protocol import GenerationBody, Reply
from gateway.api.shapes import Alternatives, StopStrings, read_tgi_schema
from gateway.api.tgi.reply import ReplyOptions, TgiReply
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import invalid
from gateway.types.generation import Sampling
from gateway.types.job import Job, Texts
from gateway.types.settings import Penalty, RepetitionPenalty, SamplingSettings, Share, TokenLimit, TopK

MAX_BEST_OF = 8


class _Grammar(Struct):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: str | Json


class _Parameters(Struct, kw_only=True):
    max_new_tokens: TokenLimit | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    watermark: bool | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    best_of: Annotated[int, Meta(ge=1, le=MAX_BEST_OF)] | None = None
    stop: StopStrings | None = None
    truncate: TokenLimit | None = None
    grammar: _Grammar | None = None
    adapter_id: str | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: Alternatives | None = None

    @property
    def is_sampled(self) -> bool:
        """TGI's rule: any value that shapes the distribution asks for sampling."""
        if self.temperature == 0:
            return False
        shaping = (self.temperature, self.top_p, self.typical_p)
        return bool(self.do_sample or self.top_k or any(value not in (None, 1) for value in shaping))

    def constraint(self) -> dict[str, Any]:
        if self.grammar is None:
            return {}
        kind, value, place = self.grammar.type, self.grammar.value, "parameters.grammar.value"
        if kind == "regex":
            return {"regex": convert(value, Annotated[str, Meta(min_length=1)], place)}  # type: ignore[arg-type]
        return {"schema": read_tgi_schema(kind, value, place)}


class GenerateRequest(GenerationBody, kw_only=True):
    api = "TGI"
    ignores_unknown = True
    read_as: ClassVar[ReadAs] = {"parameters": _Parameters}
    read_if: ClassVar[ReadIf] = {"stream": where("stream", False)}

    inputs: Annotated[str, Meta(min_length=1)]
    parameters: Json | None = None
    stream: bool = False  # only the route / lets it choose

    @property
    def is_streamed(self) -> bool:
        return False

    @property
    def _given(self) -> _Parameters:
        if self.parameters is None:  # as in TGI, where `{}` is greedy
            return _Parameters(do_sample=True)
        return convert(self.parameters, _Parameters, "parameters")

    @property
    def model_name(self) -> str:
        """Empty for the default model."""
        return self._given.adapter_id or ""

    def to_job(self, size: int) -> Job:
        given, choices = self._given, self._given.best_of or 1
        if choices > 1 and (self.is_streamed or not given.is_sampled):
            raise invalid("parameters.best_of", "above 1, it needs sampling and a reply that is not streamed")
        if given.decoder_input_details and self.is_streamed:
            raise invalid("parameters.decoder_input_details", "a stream has no place for them")
        return Job(
            model=self.model_name,
            input=Texts([self.inputs], keep_last=given.truncate),
            size=size,
            settings=SamplingSettings(
                temperature=given.temperature if given.is_sampled else 0,
                top_p=given.top_p,
                top_k=given.top_k,
                repetition_penalty=given.repetition_penalty,
            ),
            sampling=Sampling(
                typical_p=given.typical_p or 1,
                scaled_frequency_penalty=given.frequency_penalty or 0,
                watermark=bool(given.watermark),
                seed=given.seed,
                logprobs=given.top_n_tokens or (0 if choices > 1 else None),
                prompt_logprobs=0 if given.decoder_input_details else None,
                **given.constraint(),
            ),
            max_tokens=given.max_new_tokens,
            given=tuple(without_nulls(self.parameters or {}).keys() & _Parameters.__struct_fields__),
            choices_per_prompt=choices,
            stop_strings=tuple(filter(None, given.stop or ())),
            streamed=self.is_streamed,
            lists_tokens=True,
            echoes_prompt=bool(given.decoder_input_details),
            prompt_parameter="prompt",
            schema_parameter="parameters.grammar",
        )

    def new_reply(self, record: RequestRecord) -> Reply:
        given = self._given
        options = ReplyOptions(
            prefix=self.inputs if given.return_full_text else "",
            seed=given.seed if given.is_sampled else None,
            with_details=bool(given.details or given.decoder_input_details),
            with_top_tokens=bool(given.top_n_tokens),
            in_array=isinstance(self, CompatRequest),
        )
        return TgiReply(record, options)


class StreamRequest(GenerateRequest, kw_only=True):
    read_if: ClassVar[ReadIf] = {"stream": where("stream", True)}

    @property
    def is_streamed(self) -> bool:
        return True


class CompatRequest(GenerateRequest, kw_only=True):
    read_if: ClassVar[ReadIf] = {}

    @property
    def is_streamed(self) -> bool:
        return self.stream
