"""The chart's schema: the shape of values.yaml, with the gateway's own rules for its configuration."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.backends import KINDS
from gateway.config.schema import (
    AliasConfig,
    CaptureConfig,
    KeyConfig,
    ModelConfig,
    ResponsesConfig,
    ServerConfig,
    TurnsConfig,
)

Json = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_STRINGS = {"type": "object", "additionalProperties": {"type": "string"}}
_POSITIVE = {"type": "integer", "minimum": 1}
_PORT = {**_POSITIVE, "maximum": 65_535}
# By a value's own name, wherever it stands. Anything else has the type of its default.
_RULES: Mapping[str, Json] = {
    "accessMode": {"enum": ["ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany"]},
    "aliases": {"type": "array", "items": {"$ref": "#/definitions/AliasConfig"}},
    "annotations": _STRINGS,
    "capture": {"$ref": "#/definitions/CaptureConfig"},
    "digest": {"type": "string", "pattern": "^(sha256:[0-9a-f]{64})?$"},
    "extraArgs": {"type": "array", "items": {"type": "string"}},
    "extraContainers": {"type": "array", "items": {"type": "object", "required": ["name", "image"]}},
    "extraPaths": {"type": "array", "items": {"type": "string", "pattern": "^/"}},
    "files": {**_STRINGS, "propertyNames": {"pattern": r"^[\w.-]+$"}},
    "keys": {"type": "array", "items": {"$ref": "#/definitions/KeyConfig"}},
    "labels": _STRINGS,
    "maxConcurrentRequests": _POSITIVE,
    "maxInputTokens": _POSITIVE,
    "maxReplicas": _POSITIVE,
    "maxUnavailable": {"type": ["integer", "string"], "minimum": 1, "pattern": "^[1-9][0-9]*%$"},
    "minReplicas": _POSITIVE,
    "models": {"type": "array", "minItems": 1, "items": {"$ref": "#/definitions/ModelConfig"}},
    "nodeSelector": _STRINGS,
    "podAnnotations": _STRINGS,
    "podLabels": _STRINGS,
    "podSecurityContext": {"type": "object"},
    "port": _PORT,
    "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "resources": {"type": "object"},
    "responses": {"$ref": "#/definitions/ResponsesConfig"},
    "securityContext": {"type": "object"},
    "server": {"$ref": "#/definitions/ServerConfig"},
    "startupSeconds": _POSITIVE,
    "turns": {"$ref": "#/definitions/TurnsConfig"},
    "type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
}


def values_schema(defaults: Json) -> Json:
    schema = _shape_of(defaults)
    schema["properties"]["global"] = {"type": "object"}  # Helm adds it to a subchart's values
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "definitions": _configuration()}


def _shape_of(default: Any) -> Json:
    if isinstance(default, dict) and default:
        properties = {name: _RULES.get(name) or _shape_of(value) for name, value in default.items()}
        return {"type": "object", "additionalProperties": False, "properties": properties}
    kind = _TYPES[type(default)]
    return {"type": kind, "minimum": 0} if kind == "integer" else {"type": kind}


def _configuration() -> Json:
    _, sections = msgspec.json.schema_components(
        [ServerConfig, KeyConfig, ModelConfig, ResponsesConfig, TurnsConfig, CaptureConfig, AliasConfig],
        ref_template="#/definitions/{name}",
    )
    server, key = sections["ServerConfig"], sections["KeyConfig"]
    for set_by_the_chart in ("host", "port", "allow_anonymous"):
        del server["properties"][set_by_the_chart]
    server["required"] = ["drain_seconds"]
    del key["properties"]["key"]
    key["required"] = ["name"]
    # The name becomes a Secret's entry and a variable.
    key["properties"]["name"] = {"type": "string", "pattern": "^[a-z0-9][a-z0-9-]*$"}
    sections["BackendConfig"]["properties"]["type"] = {"enum": sorted(KINDS)}
    return {name: _for_helm(section) for name, section in sections.items()}


def _for_helm(node: Any) -> Any:
    """Drops defaults, which Helm ignores, and writes patterns in Go's syntax."""
    if isinstance(node, dict):
        return {name: _for_helm(value) for name, value in node.items() if name not in ("default", "title")}
    if isinstance(node, list):
        return [_for_helm(value) for value in node]
    return node.replace(r"\Z", "$") if isinstance(node, str) else node
