"""Holds replies to OpenAI's published specification."""

import json
from functools import cache

from jsonschema import Draft202012Validator

from tests.support.needs import shared


def _with_nulls(node):
    """The spec still has OpenAPI 3.0's `nullable: true` in places."""
    if isinstance(node, list):
        return [_with_nulls(each) for each in node]
    if not isinstance(node, dict):
        return node
    converted = {key: _with_nulls(value) for key, value in node.items()}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@cache
def _components():
    return _with_nulls(json.loads(shared("data/openai/openapi.json").read_bytes())["components"])


def conforms(document, name):
    Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": _components()}).validate(document)
    return document
