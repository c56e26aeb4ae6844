"""The schemas that pydantic writes for ordinary types are served, and what is not enforced is said."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from llguidance import LLMatcher

from gateway.backends import create_backend
from gateway.backends.base import BackendContext
from gateway.config.schema import BackendConfig
from gateway.grammar.relaxing import FOR_WEAKER_GRAMMARS, beyond_every_grammar, relaxed
from gateway.grammar.schemas import for_guidance
from gateway.types.generation import Sampling
from tests.support.replies import error_of, tool

STRING = {"type": "string"}
TYPES = {
    "url": pydantic.HttpUrl | None,
    "tags": set[str],
    "path": Path,
    "id": pydantic.UUID4,
    "secret": pydantic.SecretStr,
    "data": bytes,
    "address": pydantic.IPvAnyAddress,
    "price": Decimal,
    "when": datetime,
    "counts": dict[Literal["a", "b"], int],
}
EVERYTHING = pydantic.create_model("Everything", **{name: (kind, ...) for name, kind in TYPES.items()})


def answer_with(gateway, **properties):
    schema = {"type": "object", "properties": properties}
    return gateway.post(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def enforced(engine):
    tag = json.loads(engine.requests[-1]["structured_outputs"]["structural_tag"])
    return tag["format"]["json_schema"]["properties"]


@pytest.mark.parametrize("kind", ["tgi", "llamacpp", "vllm-http"])
async def test_every_engine_can_serve_them(kind):
    schema = relaxed(EVERYTHING.model_json_schema(), beyond_every_grammar)
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(for_guidance(schema)))
    for relaxation in FOR_WEAKER_GRAMMARS:
        schema = relaxed(schema, relaxation)
    backend = create_backend(BackendContext(BackendConfig(type=kind, url="http://127.0.0.1:1"), None, None, None))
    assert backend.refusal(Sampling(schema=schema)) is None
    await backend.close()


def test_only_what_cannot_be_enforced_is_left_out(gateway, engine):
    engine.say("{}")
    tags, digits = {"type": "array", "items": STRING, "maxItems": 3}, STRING | {"pattern": r"^\(?=\d+\\b$"}
    reply = answer_with(
        gateway,
        url=STRING | {"format": "uri", "maxLength": 2083},
        uniqueItems=tags | {"uniqueItems": True},
        price=STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"},
        digits=digits,
    )
    assert reply.headers["x-gateway-notice"] == "schema_narrowed, schema_relaxed"
    assert enforced(engine) == {
        "url": STRING | {"format": "uri"},
        "uniqueItems": tags,
        "price": STRING,
        "digits": digits,
    }


def test_a_schema_that_can_be_enforced_has_no_notice_and_a_bound_is_never_left_out(gateway, engine):
    engine.say("{}")
    assert "x-gateway-notice" not in answer_with(gateway, url=STRING | {"format": "uri"}).headers
    reply = answer_with(gateway, url=STRING | {"format": "uri", "minLength": 1}, n={"type": "integer", "multipleOf": 2})
    assert "`multipleOf`" in error_of(reply)["message"]


def test_the_model_is_shown_a_tools_whole_schema(gateway, engine):
    engine.say('{"tags": []}')
    tools = [tool("save", tags={"type": "array", "items": STRING, "uniqueItems": True})]
    reply = gateway.post(tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert reply.headers["x-gateway-notice"] == "schema_relaxed"
    assert '"uniqueItems": true' in engine.last_prompt and "uniqueItems" not in enforced(engine)["tags"]
