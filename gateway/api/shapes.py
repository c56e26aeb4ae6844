"""What several protocols take alike: the limits of a request, and the parts of a conversation."""

from typing import Annotated

from msgspec import Meta

from gateway.api.http.parsing import Json, decode, require_shallow
from gateway.prompt.template import RESERVED_VARIABLES
from gateway.types.conversation import Conversation, Message, Tool
from gateway.types.errors import ApiError, invalid

MAX_MESSAGES = 4096
MAX_TOOLS = MAX_CALLS = 512
MAX_STOPS = 32

Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=1000)]
StopStrings = Annotated[list[StopString], Meta(max_length=MAX_STOPS)]
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


def join_parts(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))  # as vLLM does


def read_schema(schema: object, place: str) -> Json:
    """One that a client may also give as JSON text."""
    try:
        schema = decode(schema) if isinstance(schema, str) else schema
    except ApiError:
        schema = None
    if not isinstance(schema, dict):
        raise invalid(place, "must be a JSON schema, as an object or as its text")
    require_shallow(schema, place)
    return schema


def read_tgi_schema(kind: str, value: object, place: str) -> Json:
    """TGI's `value` is the schema, or with the type json_schema an object that may hold it."""
    schema = read_schema(value, place)
    return read_schema(schema["schema"], place) if kind == "json_schema" and "schema" in schema else schema


def conversation_of(
    messages: list[Message],
    tools: list[Tool] | None,
    variables: Json | None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> Conversation:
    if variables:
        require_shallow(variables, "chat_template_kwargs")
        if reserved := sorted(RESERVED_VARIABLES.intersection(variables)):
            raise invalid("chat_template_kwargs", f"`{reserved[0]}` is set by the gateway")
    return Conversation(messages, tools, variables, add_generation_prompt, continue_final_message)
