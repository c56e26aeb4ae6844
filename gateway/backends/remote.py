"""What every backend behind a URL shares."""

import asyncio
from collections.abc import Callable
from typing import Annotated, ClassVar, TypeVar

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from gateway.backends.base import Backend, BackendContext, BackendError, Load, StalledError
from gateway.backends.http import HttpClient, MalformedError
from gateway.types.conversation import Conversation

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_PROBE_SECONDS, _PROBE_BYTES = 10, 4 * 2**20
_KIND_OF_OWNER = {"vllm": "vllm-http", "sglang": "sglang", "llamacpp": "llamacpp"}


class Tokens(msgspec.Struct):
    tokens: list[int]


class ErrorEvent(msgspec.Struct):
    message: str = ""
    code: int = 500


class ServedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: Size | None = None
    root: str | None = None
    parent: str | None = None  # of an adapter


class _ServedModels(msgspec.Struct):
    data: list[ServedModel]


class RemoteBackend(Backend):
    options: ClassVar[tuple[str, ...]] = ("url", "api_key", "ca_file", "discover")
    keeps_connections: ClassVar[bool] = True
    load_gauges: ClassVar[tuple[str, ...]] = ()  # in its /metrics: the requests that run, and those that wait

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config = context.config
        self.http = HttpClient(config.url or "", config.api_key, config.ca_file, self.keeps_connections)

    async def check_health(self) -> None:
        await self._probe("/health", bytes)

    async def reported_load(self) -> Load | None:
        return await self._probe("/metrics", self._load_in)

    async def close(self) -> None:
        await self.http.close()

    async def tokenize_chat(self, chat: Conversation) -> list[int] | None:
        """The ids that the server's own template gives a chat. None if it cannot be given this one as it is."""
        return None

    async def served_models(self) -> list[ServedModel]:
        """Engines share enough routes to pass for each other at first, but each signs this list."""
        models, ours = (await self.ask("/v1/models", _ServedModels)).data, self.context.config.type
        for model in models:
            if (kind := _KIND_OF_OWNER.get(model.owned_by or "", ours)) != ours:
                raise BackendError(f"this server is not {ours}; set the backend's `type` to {kind}")
        return models

    async def ask(self, path: str, shape: type[T], body: object = None) -> T:
        """For what does not run the model, and so is answered at once."""
        return await self._probe(path, msgspec.json.Decoder(shape).decode, body)

    async def post(self, path: str, shape: type[T], body: object, traceparent: str | None = None) -> T:
        return await self.http.request(path, msgspec.json.Decoder(shape).decode, body, traceparent)

    async def _probe(self, path: str, read: Callable[[bytes], T], body: object = None) -> T:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self.http.request(path, read, body, limit=_PROBE_BYTES)
        except TimeoutError:
            raise StalledError(f"no answer from {path} in {_PROBE_SECONDS} s") from None
        except MalformedError as error:
            problem = f"{path} did not answer as {self.context.config.type} does; check `type` and `url`"
            raise BackendError(problem, error) from None

    def _load_in(self, page: bytes) -> Load | None:
        # Only these lines are parsed: vLLM's page has a thousand.
        lines = [line for line in page.decode(errors="replace").splitlines() if line.startswith(self.load_gauges)]
        samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
        counts = [[sample.value for sample in samples if sample.name == name] for name in self.load_gauges]
        if not any(counts) or not all(0 <= sample.value < 2**31 for sample in samples):
            return None
        running, waiting = (int(sum(each)) for each in counts)
        # vLLM's that wait for an adapter's turn or for a grammar, and not for room.
        deferred = min(waiting, int(sum(each.value for each in samples if each.labels.get("reason") == "deferred")))
        return Load(running + deferred, waiting - deferred)
