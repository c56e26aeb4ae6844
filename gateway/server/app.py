"""The composition root: makes every part from a configuration."""

import asyncio
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.access.buckets import Buckets, FileBuckets, MemoryBuckets, RedisBuckets
from gateway.access.caller import Resources
from gateway.access.held_bytes import HeldBytes
from gateway.access.keys import Keyring
from gateway.access.redis_store import RedisStore
from gateway.access.sealed_store import turn_store
from gateway.access.store import LocalStore, Store
from gateway.api.http.frontend import Frontend
from gateway.api.openai.response_storage import ResponseStorage
from gateway.api.routes import create_api
from gateway.backends import require_installed
from gateway.config.schema import Config
from gateway.fleet.fleet import Fleet
from gateway.fleet.names import Names
from gateway.server.credentials import Readers, check_ca_files
from gateway.server.tls import Certificate
from gateway.telemetry.metrics import NONE, Metrics
from gateway.types.errors import OutageError, require_extra

if TYPE_CHECKING:
    from gateway.telemetry.tracing import Tracing


class App:
    """`shared_folder` is where the workers of one server keep their limits and stored responses."""

    def __init__(self, config: Config, shared_folder: Path | None = None) -> None:
        for model in config.models:
            for backend in model.backends:
                require_installed(backend.type)
        self.config = config
        self.metrics = Metrics()
        self.fleet = Fleet(self.metrics, config.server.workers)
        self._tracing = _tracing(config.server.otlp_endpoint)
        buckets: Buckets = FileBuckets(shared_folder) if shared_folder else MemoryBuckets()
        self._store: Store = LocalStore(config.responses, shared_folder, self.metrics.evictions)
        if config.redis_url:
            failures = self.metrics.redis_failures
            self._store = RedisStore(config.responses, config.redis_url, failures, self.metrics.evictions)
            buckets = RedisBuckets(config.redis_url, buckets, failures)
        self._turns = turn_store(config, shared_folder, self.metrics)
        self._shared = Resources(self.metrics, buckets, HeldBytes(config.server.max_held_bytes), turns=self._turns)
        self._keyring = Keyring.read(config.keys)
        self._count_keys_from_zero(config)
        self.certificate = Certificate(config.server.tls) if config.server.tls else None
        self._pending: list[Keyring] = []
        self._reloading = asyncio.Lock()
        self.frontend = Frontend(config.server, self._keyring, self._shared, self._tracing)
        storage = ResponseStorage(self._store, config, self._shared.executor)
        self.api = create_api(self.fleet, self.frontend, storage)

    async def reconfigure(self, config: Config) -> None:
        """A key that the configuration removes or rotates changes at once. All else waits for the new replicas."""
        keyring = Keyring.read(config.keys)
        check_ca_files(config)
        self._pending.append(keyring)
        self._publish_keys()
        try:
            async with self._reloading:
                await self.fleet.reload(config.models, config.aliases)
            self._keyring = keyring
            self._count_keys_from_zero(config)
        except OutageError:  # a replica's fault must not bring a key back
            self._keyring = self._keyring.ahead_of(keyring)
            raise
        finally:
            self._pending.remove(keyring)
            self._publish_keys()

    def credential_readers(self) -> Readers:
        paths = set().union(*(keyring.files for keyring in (self._keyring, *self._pending)))
        readers: Readers = {(path,): partial(self._reread_keys, path) for path in paths}
        if self.certificate:
            readers[self.certificate.files] = self.certificate.reread
        return readers

    def _reread_keys(self, path: str) -> None:
        for keyring in (self._keyring, *self._pending):
            keyring.reread(path)
        self._publish_keys()

    def _publish_keys(self) -> None:
        self.frontend.keyring = reduce(Keyring.ahead_of, self._pending, self._keyring)

    def _count_keys_from_zero(self, config: Config) -> None:
        names = Names(config.models, config.aliases)
        self._shared.cache_scopes.update(key.cache_scope for key in config.keys)
        for key in config.keys or [None]:
            self.metrics.count_key_from_zero(key.name if key else NONE, names.reachable(key))

    async def close(self) -> None:
        await self.fleet.close()
        await self._shared.buckets.close()
        await self._store.close()
        await self._turns.close()
        if self._tracing:
            self._tracing.close()


def _tracing(endpoint: str | None) -> "Tracing | None":
    if endpoint is None:
        return None
    require_extra("server.otlp_endpoint", "opentelemetry.exporter", "tracing")
    from gateway.telemetry.tracing import Tracing

    return Tracing(endpoint)
