"""What TGI 3.3's router accepts, in its order and in its words."""

import json
import struct
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

ROUND = 1024
Unsigned = Annotated[int, Meta(ge=0, lt=2**32)]


class TgiError(Exception):
    """Sent with its status by /generate, and inside an HTTP 200 by /generate_stream."""

    def __init__(self, status, kind, message):
        self.status, self.body = status, {"error": message, "error_type": kind}


class Limits(Struct, kw_only=True):
    max_total_tokens: int
    max_input_tokens: int
    max_concurrent_requests: int = 128
    max_stop_sequences: int = 4
    max_best_of: int = 2


class Grammar(Struct):
    type: Literal["json", "json_object", "regex", "json_schema"]
    value: Any


class Parameters(Struct):
    """Unknown keys are ignored. Booleans and `stop` cannot be null."""

    do_sample: bool = False
    details: bool = False
    decoder_input_details: bool = False
    watermark: bool = False
    stop: list[str] = []
    return_full_text: bool | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    top_p: float | None = None
    typical_p: float | None = None
    top_k: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    max_new_tokens: Unsigned | None = None
    top_n_tokens: Unsigned | None = None
    truncate: Unsigned | None = None
    best_of: Unsigned | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    grammar: Grammar | None = None

    @property
    def samples(self):
        """Temperature 1 alone is greedy, and so is a seed alone."""
        warped = (self.top_k, self.top_p, self.typical_p) != (None, None, None)
        return self.do_sample or self.temperature not in (None, 1) or warped


class Request(Struct):
    inputs: str
    parameters: Parameters = field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool = False


def invalid(message):
    return TgiError(422, "validation", f"Input validation error: {message}")


def _float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def check_parameters(request, limits, streamed):
    given = request.parameters
    if (given.best_of or 1) > 1:
        if streamed:
            raise invalid("`best_of` != 1 is not supported when streaming tokens")
        raise invalid("this test server does not implement `best_of`")
    if streamed and given.decoder_input_details:
        raise invalid("`decoder_input_details` == true is not supported when streaming tokens")
    for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens"):
        if (value := getattr(given, name)) is not None and _float32(value) <= 0:
            raise invalid(f"`{name}` must be strictly positive")
    if not -2 <= (given.frequency_penalty or 0) <= 2:
        raise invalid("`frequency_penalty` must be >= -2.0 and <= 2.0")
    for name in ("top_p", "typical_p"):
        if (value := getattr(given, name)) is not None and not 0 < _float32(value) < 1:
            raise invalid(f"`{name}` must be > 0.0 and < 1.0")
    if len(given.stop) > limits.max_stop_sequences:
        raise invalid(f"`stop` supports up to {limits.max_stop_sequences} stop sequences. Given: {len(given.stop)}")
    if (given.top_n_tokens or 0) > 5:
        raise invalid(f"`top_n_tokens` must be >= 0 and <= 5. Given: {given.top_n_tokens}")
    if not request.inputs:
        raise invalid("`inputs` cannot be empty")
    if given.truncate is not None and not 0 < given.truncate <= limits.max_input_tokens:
        raise invalid(
            f"`truncate` must be strictly positive and less than {limits.max_input_tokens}. Given: {given.truncate}"
        )


def round_length(input_length, max_new_tokens, limits):
    """Every round gets the same length, whatever the earlier ones have used of the budget."""
    length = min(ROUND, max_new_tokens or max(0, limits.max_total_tokens - input_length))
    if input_length + length > limits.max_total_tokens:
        raise invalid(
            f"`inputs` tokens + `max_new_tokens` must be <= {limits.max_total_tokens}. "
            f"Given: {input_length} `inputs` tokens and {length} `max_new_tokens`"
        )
    if input_length > limits.max_input_tokens:
        raise invalid(f"`inputs` must have less than {limits.max_input_tokens} tokens. Given: {input_length}")
    return length


def _check_as_early_outlines(part):
    """TGI's outlines-core refuses more than ours."""
    if not isinstance(part, dict):
        return
    if "properties" not in part:
        for keyword, values in (("enum", part.get("enum", ())), ("const", [part.get("const")])):
            if any(isinstance(value, dict | list) for value in values):
                raise ValueError(f"Unsupported data type in {keyword}")
        if "~" in part.get("$ref", ""):
            raise ValueError("Invalid reference path")
        if isinstance(part.get("type"), list) and part.keys().isdisjoint(("anyOf", "oneOf", "enum", "const", "$ref")):
            raise ValueError("'type' must be a string")
    named = [each for keyword in ("properties", "$defs", "definitions") for each in part.get(keyword, {}).values()]
    listed = [each for keyword in ("anyOf", "oneOf", "allOf", "prefixItems") for each in part.get(keyword, ())]
    for inner in (*named, *listed, part.get("items"), part.get("additionalProperties")):
        _check_as_early_outlines(inner)


def regex_as_early_outlines(schema):
    """Our outlines-core, made to behave as TGI's. tests/backends/test_grammar.py holds it to that one."""
    from outlines_core.json_schema import build_regex_from_schema

    _check_as_early_outlines(schema)
    return build_regex_from_schema(json.dumps(schema)).replace(r'\\["\\/bfnrt]', r'\\["\\]')  # its only escapes


def grammar_regex(grammar, to_regex=regex_as_early_outlines):
    """The router turns a schema into a regular expression, and passes one on unchecked."""
    if grammar is None or grammar.type == "regex":
        return grammar and grammar.value
    try:
        schema = grammar.value["schema"] if grammar.type == "json_schema" else grammar.value
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if "properties" not in schema:
            raise invalid("grammar is not valid: Grammar must have a 'properties' field")
        return to_regex(schema)
    except (KeyError, TypeError, ValueError) as error:
        raise invalid(f"grammar is not valid: cannot compile regex from schema: {error}") from None
