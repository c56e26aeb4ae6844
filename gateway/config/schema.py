"""Every configuration key, with its default and the rules between keys."""

import fnmatch
import ipaddress
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import asdict

from gateway.config.reply_format import ReplyFormat, ToolFormat
from gateway.types.notice import FatalNotices
from gateway.types.pooling import Task
from gateway.types.settings import (
    Bias,
    Priority,
    ReasoningEffort,
    ReasoningLimit,
    ResponseFormat,
    SamplingSettings,
    Seed,
    TokenLimit,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FileCheck = Literal[
    "special_tokens",
    "vocabulary_size",
    "markers",
    "unknown_token",
    "bos",
    "stop_tokens",
    "template",
    "replies",
    "whitespace",
    "characters",
    "decoding",
    "sentencepiece",
    "legacy",
    "conversion",
    "split_pattern",
    "frame",
    "prefixes",
    "pins",
]
_LiveCheck = Literal[
    "tokenize",
    "prefill",
    "vocabulary",
    "splitting",
    "decoder_start",
    "weights",
    "normalization",
    "pooling",
    "scores",
    "grammar",
    "adapters",
    "agreement",
    "images",
    "cached_tokens",
    "engine_template",
]
CheckName = Literal[_FileCheck, _LiveCheck]

Text = Annotated[str, Meta(min_length=1)]
# Sent in headers, so printable ASCII with no space at either end.
HeaderText = Annotated[str, Meta(pattern=r"^[!-~]([ -~]*[!-~])?\Z")]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]
Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_Stop = Annotated[str, Meta(max_length=1000)]
_LONGEST_NAME = 256  # that a pattern matches, since a stream repeats the name in each chunk


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TlsConfig(Section, frozen=True, kw_only=True):
    cert_file: Text
    key_file: Text


class ServerConfig(Section, frozen=True, kw_only=True):
    host: Text = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    workers: Positive = 1
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 120
    allow_anonymous: bool = False
    max_body_bytes: Positive = 8 * 2**20
    max_held_bytes: Positive = 768 * 2**20
    client_timeout_seconds: Seconds = 60
    request_timeout_seconds: Seconds | None = None
    keepalive_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 15
    cors_origins: tuple[Text, ...] = ()
    unknown_parameters: Literal["refuse", "ignore"] = "refuse"
    otlp_endpoint: Text | None = None
    tls: TlsConfig | None = None

    def __post_init__(self) -> None:
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[^\s/?#@]+/?", origin):
                raise ValueError(f"`cors_origins`: {origin} is no origin. Write one such as https://app.example.com")
        if self.otlp_endpoint:
            _require_http_url("otlp_endpoint", self.otlp_endpoint)

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class ResponsesConfig(Section, frozen=True, kw_only=True):
    store: bool = True
    ttl_seconds: Annotated[float, Meta(gt=0, le=365 * 86_400)] = 3600
    max_bytes: Positive = 128 * 2**20


class TurnsConfig(Section, frozen=True, kw_only=True):
    keep: bool = True
    ttl_seconds: Annotated[float, Meta(gt=0, le=365 * 86_400)] = 3600
    max_bytes: Positive = 128 * 2**20


class CaptureConfig(Section, frozen=True, kw_only=True):
    path: Text = "captures"
    share: Annotated[float, Meta(ge=0, le=1)] = 0
    max_bytes: Positive = 2**30


class KeyConfig(Section, frozen=True, kw_only=True):
    name: Text
    key: HeaderText | Annotated[tuple[HeaderText, ...], Meta(min_length=1)] | None = None
    key_sha256: Sha256 | Annotated[tuple[Sha256, ...], Meta(min_length=1)] | None = None
    key_file: Text | None = None
    models: tuple[str, ...] | None = None
    admin: bool = False
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    tokens_per_day: Positive | None = None
    tokens_per_month: Positive | None = None
    expires: datetime | None = None
    max_concurrency: Positive | None = None
    priority: Priority = 0
    cache_group: Text | None = None
    metrics: bool = False
    capture: bool = False

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.key, self.key_sha256, self.key_file)) != 1:
            raise ValueError("give exactly one of `key`, `key_sha256` and `key_file`")

    @property
    def cache_scope(self) -> str:
        return f"group {self.cache_group}" if self.cache_group else f"key {self.name}"

    @property
    def has_quota(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires.timestamp() <= time.time()

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


class BackendConfig(Section, frozen=True, kw_only=True):
    type: Text  # a key of backends.KINDS
    name: HeaderText | None = None
    tier: Count = 0
    max_concurrency: Positive | None = None
    quantization: Text | None = None
    model: Text | None = None
    url: Text | None = None
    api_key: HeaderText | None = None
    ca_file: Text | None = None
    discover: bool = False
    drain: bool = False
    devices: tuple[Count, ...] = ()
    engine_args: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.url:
            _require_http_url("url", self.url)
        if self.ca_file and self.url and urlsplit(self.url).scheme != "https":
            raise ValueError("`ca_file` needs an https:// url")
        if self.discover and urlsplit(self.url or "").scheme != "http":
            raise ValueError("`discover` needs an http:// url: a certificate does not name each address")

    @property
    def in_process(self) -> bool:
        return self.url is None


class RoutingConfig(Section, frozen=True, kw_only=True):
    queue_size: Count = 256
    queue_timeout_seconds: Seconds = 30
    first_token_timeout_seconds: Seconds = 120
    token_timeout_seconds: Seconds = 30
    max_attempts: Positive = 3
    max_resumes: Count = 3
    resume_across_quantizations: bool = False
    health_interval_seconds: Seconds = 5
    verify_interval_seconds: Seconds = 60


class ImagesConfig(Section, frozen=True, kw_only=True):
    """The limits are for all images of one request together."""

    max_count: Count = 16
    max_bytes: Positive = 20 * 2**20
    max_pixels: Annotated[int, Meta(ge=1, le=10**9)] = 50_000_000
    hosts: tuple[Text, ...] = ()
    fetch_timeout_seconds: Seconds = 10

    def __post_init__(self) -> None:
        for host in self.hosts:
            if not re.fullmatch(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?", host):
                raise ValueError(f"`hosts`: {host} is no host. Write one such as cdn.example.com or files:9000")


class StructuredOutputs(Section, frozen=True, kw_only=True):
    """As in a request. A schema goes in `response_format`."""

    regex: Text | None = None
    choice: Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None
    grammar: Text | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.regex, self.choice, self.grammar)) != 1:
            raise ValueError("give exactly one of `regex`, `choice` and `grammar`")


# What a request can set, and `defaults` cannot.
NOT_DEFAULTS = (
    *("n", "best_of", "logprobs", "top_logprobs", "echo", "return_token_ids"),
    *("stream", "stream_options", "encoding_format"),
)


class Defaults(SamplingSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    generation_config: bool | None = None
    max_tokens: TokenLimit | None = None
    reasoning_effort: ReasoningEffort | None = None
    max_reasoning_tokens: ReasoningLimit | None = None
    input_type: Text | None = None
    dimensions: Positive | None = None
    fail_on_notice: FatalNotices | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[tuple[Count, ...], Meta(max_length=128)] | None = None
    stop_loops: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    ignore_eos: bool | None = None
    seed: Seed | None = None
    logit_bias: dict[Count, Bias] | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    watermark: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    trim_history: bool | None = None
    exact_turns: bool | None = None
    priority: Priority | None = None

    def __post_init__(self) -> None:
        if self.response_format and self.structured_outputs:
            raise ValueError("an answer has one form, so give `response_format` or `structured_outputs`")


class AdapterConfig(Section, frozen=True, kw_only=True):
    name: Text
    path: Text | None = None


class UpstreamConfig(Section, frozen=True, kw_only=True):
    url: Text
    model: Text
    api_key: HeaderText | None = None
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = "max_completion_tokens"

    def __post_init__(self) -> None:
        _require_http_url("url", self.url)


_HOSTED_KEYS = ("name", "upstream", "task", "context_length", "max_output_tokens", "defaults", "images", "routing")
_HOSTED_ROUTING_KEYS = ("first_token_timeout_seconds", "token_timeout_seconds")


class ModelConfig(Section, frozen=True, kw_only=True):
    name: Text
    model: Text = ""  # only a hosted model has none
    backends: tuple[BackendConfig, ...] = ()
    upstream: UpstreamConfig | None = None
    revision: Text | None = None
    tokenizer: Text | None = None
    split_pattern: Text | None = None
    chat_template: Text | None = None
    accept: tuple[CheckName, ...] = ()
    pins: Text | None = None
    context_length: Positive | None = None
    max_output_tokens: Positive | None = None
    stop_loops: bool = False
    tool_format: ToolFormat | None = None
    reply_format: ReplyFormat = ReplyFormat()
    reasoning: bool | None = None
    typed_markers: Literal["neutralize", "refuse"] = "neutralize"
    task: Task | None = None
    long_inputs: Literal["refuse", "truncate"] = "refuse"
    prefixes: dict[Text, str] = {}
    matryoshka_dimensions: tuple[Positive, ...] = ()
    images: ImagesConfig = ImagesConfig()
    defaults: Defaults | None = None
    adapters: tuple[AdapterConfig, ...] = ()
    require_agreement: bool = False
    routing: RoutingConfig = RoutingConfig()

    def __post_init__(self) -> None:
        _require_unique("backend name", (name for name, _ in self.named_backends()))
        if not (self.model or self.upstream):
            raise ValueError("`model` is required: a Hub id or a folder. A hosted model has `upstream` in its place")
        if self.upstream:
            _require_only(_HOSTED_KEYS, self, ModelConfig(name="-", model="-"), unset={"model": ""})
            _require_only(_HOSTED_ROUTING_KEYS, self.routing, RoutingConfig(), unset={})
            _require_only(("hosts",), self.images, ImagesConfig(), unset={})
            if self.task == "rerank":
                raise ValueError("`task`: OpenAI's API has no rerank, so a model with `upstream` cannot do that")

    @property
    def served_names(self) -> tuple[str, ...]:
        """What a request, an alias or a key's list may name to reach this model."""
        return (self.name, *(adapter.name for adapter in self.adapters))

    def named_backends(self) -> list[tuple[str, BackendConfig]]:
        """A backend without a name is called after its type, and numbered from the second on."""
        seen: Counter[str] = Counter()
        named = []
        for backend in self.backends:
            name = backend.name
            if name is None:
                seen[backend.type] += 1
                name = backend.type if seen[backend.type] == 1 else f"{backend.type}-{seen[backend.type]}"
            named.append((name, backend))
        return named


class AliasConfig(Section, frozen=True, kw_only=True):
    name: Text
    to: Text | dict[str, Annotated[float, Meta(ge=0, le=1e9)]]
    defaults: Defaults | None = None
    fallbacks: tuple[Text, ...] = ()
    keys: dict[Text, Text] = {}  # the model that each of these keys gets, whatever `to` says

    def __post_init__(self) -> None:
        if not any(self.weights.values()):
            raise ValueError("`to` needs a model with a weight above 0")
        _require_unique("fallback", self.fallbacks)

    @property
    def weights(self) -> dict[str, float]:
        weights: dict[str, float] = {self.to: 1} if isinstance(self.to, str) else self.to
        return weights | {name: 0 for name in self.keys.values() if name not in weights} if self.keys else weights

    @property
    def sides(self) -> list[str]:
        """The models that get some request first."""
        return [name for name, weight in self.weights.items() if weight or name in self.keys.values()]

    @property
    def is_pattern(self) -> bool:
        return "*" in self.name

    def matches(self, name: str) -> bool:
        return 0 < len(name) <= _LONGEST_NAME and bool(_pattern(self.name).match(name))


class Config(Section, frozen=True, kw_only=True):
    models: Annotated[tuple[ModelConfig, ...], Meta(min_length=1)]
    server: ServerConfig = ServerConfig()
    aliases: tuple[AliasConfig, ...] = ()
    keys: tuple[KeyConfig, ...] = ()
    responses: ResponsesConfig = ResponsesConfig()
    turns: TurnsConfig = TurnsConfig()
    capture: CaptureConfig = CaptureConfig()
    redis_url: Text | None = None
    quota_file: Text | None = None

    def __post_init__(self) -> None:
        if problems := [*self._name_problems(), *self._access_problems()]:
            raise ValueError(*problems)

    def _name_problems(self) -> Iterator[str]:
        """Each begins with its place."""
        places = [(f"models[{at}].name", name) for at, model in enumerate(self.models) for name in model.served_names]
        served, key_names = {name for _, name in places}, {key.name for key in self.keys}
        places += [(f"aliases[{at}].name", alias.name) for at, alias in enumerate(self.aliases)]
        names, patterns = {name for _, name in places}, [alias for alias in self.aliases if alias.is_pattern]
        yield from _repeats("model name", places)
        yield from _repeats("key name", [(f"keys[{at}].name", key.name) for at, key in enumerate(self.keys)])
        for at, alias in enumerate(self.aliases):
            to = [alias.to] if isinstance(alias.to, str) else alias.to
            for place, targets in (("to", to), ("fallbacks", alias.fallbacks), ("keys", alias.keys.values())):
                for name in (name for name in targets if name not in served):
                    hint = ". An alias cannot lead to an alias" if name in names else ""
                    yield f"aliases[{at}].{place}: there is no model `{name}`{hint}"
            for name in (name for name in alias.keys if name not in key_names):
                yield f"aliases[{at}].keys: there is no key with the name `{name}`"
        for at, key in enumerate(self.keys):
            for name in key.models or ():
                if name not in names and ("*" in name or not any(alias.matches(name) for alias in patterns)):
                    yield f"keys[{at}].models: there is no model `{name}`"

    def _access_problems(self) -> Iterator[str]:
        if not (self.keys or self.server.on_loopback or self.server.allow_anonymous):
            yield (
                f"server.host: {self.server.host} is open to the network and there are no `keys`. "
                "Add a key, or set `server.allow_anonymous: true`"
            )
        if self.redis_url and not self.redis_url.startswith(("redis://", "rediss://", "unix://")):
            yield "redis_url: must begin with redis://, rediss:// or unix://"


@cache
def _pattern(name: str) -> re.Pattern[str]:
    """Only `*` is special."""
    return re.compile(fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", name)))


def _repeats(what: str, places: list[tuple[str, str]]) -> Iterator[str]:
    counts = Counter(name for _, name in places)
    for name, place in {name: place for place, name in places if counts[name] > 1}.items():
        yield f"{place}: the {what} `{name}` is used {counts[name]} times"


def _require_only(keys: tuple[str, ...], section: Section, blank: Section, unset: dict[str, str]) -> None:
    for key, default in (asdict(blank) | unset).items():
        if key not in keys and getattr(section, key) != default:
            raise ValueError(f"`{key}` does not apply to a model with `upstream`")


def _require_unique(what: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"the {what} `{value}` is used {count} times")


def _require_http_url(key: str, url: str | None) -> None:
    parts = urlsplit(url or "")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"`{key}` must be an address such as http://host:8080")
    if parts.username or parts.query or parts.fragment:
        raise ValueError(f"`{key}` cannot hold credentials or a query")
