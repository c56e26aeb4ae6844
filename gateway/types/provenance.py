"""What serves a name on one backend. Its digest is OpenAI's `system_fingerprint`."""

import hashlib
from typing import Self

import msgspec
from msgspec import Struct


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


class Provenance(Struct, frozen=True):
    system_fingerprint: str
    model: str  # a Hub id or a folder
    commit: str | None
    tokenizer: str  # a digest
    template: str | None  # a digest
    quantization: str | None
    adapter: str | None

    @classmethod
    def of(cls, **parts: str | None) -> Self:
        return msgspec.convert({"system_fingerprint": f"fp_{digest_of(parts)}", **parts}, cls)
