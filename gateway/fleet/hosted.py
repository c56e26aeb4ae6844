"""A model that someone else serves, behind an OpenAI-compatible API. It has no tokenizer, replicas or queue here."""

import asyncio

from gateway.backends.http import HttpClient
from gateway.config.schema import ModelConfig
from gateway.telemetry.metrics import Metrics
from gateway.types.pooling import Task
from gateway.types.provenance import Provenance

BACKEND = "upstream"  # in metrics, logs and headers


class HostedModel:
    def __init__(self, config: ModelConfig, metrics: Metrics) -> None:
        assert config.upstream is not None
        self.config, self.upstream, self.context_length = config, config.upstream, config.context_length
        self.task: Task = config.task or "generate"
        # A connection that the other side closes just as it is used again would fail a request, and none is retried.
        self.http = HttpClient(config.upstream.url, config.upstream.api_key, None, keeps_connections=False)
        self.metrics = metrics.of(config.name, BACKEND)
        self.provenance: dict[str, dict[str, Provenance]] = {config.name: {}}  # it cannot be known
        self.open_requests = 0
        metrics.count_refusals_from_zero(config.name)

    async def retire(self) -> None:
        while self.open_requests:
            await asyncio.sleep(0.1)
        await self.http.close()
