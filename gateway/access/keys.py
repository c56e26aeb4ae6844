"""API keys."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.load import unfilled_variable
from gateway.config.schema import KeyConfig
from gateway.types.errors import ApiError

_KEY = re.compile(r"(?![\"'])[!-~]+")
_COMMENT = re.compile(r"(^|\s)#.*")


class Keyring(Struct, frozen=True):
    """Keys by their SHA-256, so the time that a look-up takes says nothing of a key's bytes or length."""

    keys: dict[bytes, KeyConfig]
    is_open: bool = False

    @classmethod
    def of(cls, entries: Iterable[KeyConfig], files: Mapping[str, bytes]) -> tuple["Keyring", list[str]]:
        """The keys that can be read, and what is wrong with the rest. `files` has each `key_file` that exists."""
        keys: dict[bytes, KeyConfig] = {}
        problems: list[str] = []
        for entry in entries:
            path = entry.key_file
            secrets = _keys_in(path, files.get(path, b""), problems) if path else _each(entry.key)
            digests = [hashlib.sha256(secret.encode()).digest() for secret in secrets]
            for digest in digests + [bytes.fromhex(digest) for digest in _each(entry.key_sha256)]:
                if (holder := keys.get(digest)) and holder.name != entry.name:
                    problems.append(f"keys: two entries have the same `key`: {holder.name} and {entry.name}")
                else:  # without the secret, since a keyring is written to the workers' folder
                    keys[digest] = replace(entry, key=None, key_file=None, key_sha256=digest.hex())
        return cls(keys), problems

    def within(self, newer: "Keyring", entries: Iterable[KeyConfig]) -> "Keyring":
        """Only the rights that both give. `entries` are this keyring's: a new secret for one of them has its rights."""
        if newer.is_open or self.is_open:
            return self if newer.is_open else newer
        by_name, keys = {entry.name: entry for entry in entries}, {}
        for digest, entry in newer.keys.items():
            known = self.keys.get(digest) or by_name.get(entry.name)
            if known and (common := _common_rights(known, entry)):
                keys[digest] = common
        return Keyring(keys)

    def authenticate(self, headers: Mapping[bytes, bytes]) -> KeyConfig | None:
        """None if anyone may ask. Of two valid keys, the one in `Authorization` counts."""
        if self.is_open:
            return None
        if not (offered := _offered(headers)):
            raise _unauthorized("There is no API key. Send the header `Authorization: Bearer KEY` or `x-api-key: KEY`.")
        matches = [self.keys[digest] for digest in offered if digest in self.keys]
        if not matches:
            raise _unauthorized("The API key is not one of this gateway's.")
        if matches[0].metrics:
            raise ApiError(403, "metrics_key", "This key has `metrics: true`, so it may only read /metrics.")
        return matches[0]

    def may_read_usage(self, headers: Mapping[bytes, bytes]) -> bool:
        return self.is_open or any(_reads_usage(key) and not key.has_expired for key in self.known(headers))

    def known(self, headers: Mapping[bytes, bytes]) -> list[KeyConfig]:
        """The entries of the keys in the headers, whatever they may do."""
        return [self.keys[digest] for digest in _offered(headers) if digest in self.keys]


def expired(key: KeyConfig) -> ApiError:
    return _unauthorized(f"The API key expired on {key.expires:%Y-%m-%d at %H:%M:%S} UTC.", "expired_api_key")


def _offered(headers: Mapping[bytes, bytes]) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    tokens = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return [hashlib.sha256(token).digest() for token in map(bytes.strip, tokens) if token]


def _reads_usage(key: KeyConfig) -> bool:
    return key.admin or key.metrics


def _common_rights(old: KeyConfig, new: KeyConfig) -> KeyConfig | None:
    if old.metrics or new.metrics:
        return replace(old, metrics=True) if _reads_usage(old) and _reads_usage(new) else None
    return replace(
        old,
        models=new.models if old.models is None else tuple(filter(new.allows, old.models)),
        admin=old.admin and new.admin,
        capture=old.capture and new.capture,
        requests_per_minute=min(filter(None, (old.requests_per_minute, new.requests_per_minute)), default=None),
        tokens_per_minute=min(filter(None, (old.tokens_per_minute, new.tokens_per_minute)), default=None),
        tokens_per_day=min(filter(None, (old.tokens_per_day, new.tokens_per_day)), default=None),
        tokens_per_month=min(filter(None, (old.tokens_per_month, new.tokens_per_month)), default=None),
        expires=min(filter(None, (old.expires, new.expires)), default=None),
        max_concurrency=min(filter(None, (old.max_concurrency, new.max_concurrency)), default=None),
        priority=max(old.priority, new.priority),
        cache_group=old.cache_group if old.cache_group == new.cache_group else None,
    )


def _each(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or ()


def _keys_in(path: str, content: bytes, problems: list[str]) -> list[str]:
    secrets = []
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        secret = _COMMENT.sub("", line).strip()
        if unfilled_variable(secret):
            problems.append(f"{path}, line {number}: variables are not filled in here. Write the key itself")
        elif _KEY.fullmatch(secret):
            secrets.append(secret)
        elif secret:
            problem = "write one key on each line, in printable ASCII with no spaces or quotes, and save it as UTF-8"
            problems.append(f"{path}, line {number}: {problem}")
    return secrets


def _unauthorized(message: str, code: str = "invalid_api_key") -> ApiError:
    return ApiError(401, code, message, headers={"www-authenticate": "Bearer"})
