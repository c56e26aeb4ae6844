"""The fields of a request that rightly do nothing, and so get no notice. docs/api.md shows the same list."""

from typing import Literal, NamedTuple

Api = Literal["chat", "completions", "Responses", "Messages", "TGI", "retrieval", "detokenize"]
_OPENAI: tuple[Api, ...] = ("chat", "completions", "Responses")


class NoEffect(NamedTuple):
    apis: tuple[Api, ...]
    # Paths without their indexes. `*.a` is at any depth, and `a=b` is only with that value.
    fields: str
    reason: str


_LABEL = "A label for a provider's own records"
_CACHE = "Engines cache prefixes by themselves"
_SPEED = "A hint for speed or price"
_SENT_BACK = "A reply had it, and the model did not write it"
_ALWAYS = "The gateway does so anyway"
_SCHEMA = "A schema is always enforced, and its name is only a label"

NO_EFFECT = (
    NoEffect((*_OPENAI, "retrieval"), "user", _LABEL),
    NoEffect(_OPENAI, "safety_identifier", _LABEL),
    NoEffect(("chat", "completions", "Messages"), "metadata", _LABEL),
    NoEffect(("Responses",), "client_metadata", _LABEL),
    NoEffect(_OPENAI, "prompt_cache_key prompt_cache_retention prompt_cache_options.mode", _CACHE),
    NoEffect(_OPENAI, "prompt_cache_options.ttl prompt_cache_options.prewarm=false *.prompt_cache_breakpoint", _CACHE),
    NoEffect(("chat", "Messages"), "*.cache_control", _CACHE),
    NoEffect((*_OPENAI, "Messages"), "service_tier", _SPEED),
    NoEffect(("chat",), "prediction", _SPEED),
    NoEffect(("Messages",), "speed tools.eager_input_streaming", _SPEED),
    NoEffect(("chat",), "messages.parsed messages.tool_calls.index messages.tool_calls.type=function", _SENT_BACK),
    NoEffect(("chat",), "messages.tool_calls.function.parsed_arguments", _SENT_BACK),
    NoEffect(("Responses",), "input.id input.status input.parsed_arguments input.caller.type=direct", _SENT_BACK),
    NoEffect(("Responses",), "input.content.logprobs input.content.parsed", _SENT_BACK),
    NoEffect(("Messages",), "messages.content.signature messages.content.parsed_output", _SENT_BACK),
    NoEffect(("Messages",), "messages.content.caller.type=direct", _SENT_BACK),
    NoEffect(("chat",), "response_format.json_schema.name response_format.json_schema.strict", _SCHEMA),
    NoEffect(("Responses",), "text.format.name text.format.strict", _SCHEMA),
    NoEffect(("chat", "Responses"), "*.detail=auto *.detail=high", "The model's processor chooses the resolution"),
    NoEffect(("Messages",), "*.media_type", "An image's own bytes tell its type"),
    NoEffect(("Responses",), "max_tool_calls", "It bounds OpenAI's own tools, of which none runs here"),
    NoEffect(_OPENAI, "stream_options.include_obfuscation=false", _ALWAYS),
    NoEffect(("chat", "completions"), "store=false", _ALWAYS),
    NoEffect(("Responses",), "stream_options.include_usage text.verbosity=medium", _ALWAYS),
    NoEffect(("Responses", "Messages"), "tools.defer_loading=false", _ALWAYS),
    NoEffect(("Messages",), "messages.content.is_error=false thinking.display=summarized", _ALWAYS),
)


def fields_of(api: Api) -> list[tuple[str, object]]:
    """Each path, with the one value for which it is listed, or else None."""
    listed = (field.partition("=") for entry in NO_EFFECT if api in entry.apis for field in entry.fields.split())
    return [(path, False if value == "false" else value or None) for path, _, value in listed]
