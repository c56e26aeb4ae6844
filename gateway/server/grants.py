"""The rights that a file gives. They are read even from a file with mistakes, since what it takes away must go."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.access.keys import Keyring
from gateway.config.load import parse, path_from
from gateway.config.schema import CaptureConfig, KeyConfig, ResponsesConfig, ServerConfig, TurnsConfig
from gateway.types.errors import SetupError

T = TypeVar("T")
_SOURCES = ("key", "key_sha256", "key_file")


class Grants(Struct, frozen=True):
    keyring: Keyring
    stores_responses: bool = True
    keeps_turns: bool = True
    captured_share: float = 0


def read_grants(document: dict[str, Any], keyring: Keyring, *, may_stay_open: bool) -> Grants:
    """`may_stay_open`: the gateway is on loopback and has had no keys, so it needs no `allow_anonymous`."""
    is_anonymous = _switch(document, "server", ServerConfig, "allow_anonymous")
    is_open = not document.get("keys") and (is_anonymous or (may_stay_open and "keys" not in document))
    return Grants(
        Keyring(keyring.keys, is_open),
        _switch(document, "responses", ResponsesConfig, "store"),
        _switch(document, "turns", TurnsConfig, "keep"),
        float(_switch(document, "capture", CaptureConfig, "share")),
    )


def readable_entries(document: dict[str, Any], folder: Path) -> Iterator[KeyConfig]:
    """One for each secret that can be read. A mistake in an entry takes only the right that it stands in."""
    entries = document.get("keys")
    for entry in entries if isinstance(entries, list) else ():
        if not isinstance(entry, dict):
            continue
        rights: dict[str, Any] = {"name": "unnamed"}
        for field in entry.keys() - _SOURCES:
            if _attempt({"name": "any", "key": "any", field: entry[field]}, KeyConfig):
                rights[field] = entry[field]
            elif field == "models":
                rights[field] = []
        for field in _SOURCES:
            for source in entry[field] if isinstance(entry.get(field), list) else [entry.get(field)]:
                if source is not None and (key := _attempt(rights | {field: source}, KeyConfig)):
                    yield replace(key, key_file=key.key_file and path_from(folder, key.key_file))


def _switch(document: dict[str, Any], name: str, section: type, field: str) -> bool:
    """Off if it cannot be read."""
    values = document.get(name) or {}
    return isinstance(values, dict) and getattr(_attempt({field: values.get(field)}, section), field, False)


def _attempt(values: dict[str, Any], section: type[T]) -> T | None:
    with suppress(SetupError):
        return parse(values, section)
    return None
