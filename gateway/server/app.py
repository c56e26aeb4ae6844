"""The composition root: makes every part from a configuration."""

from pathlib import Path
from typing import TYPE_CHECKING

from gateway.access.buckets import Buckets, FileBuckets, MemoryBuckets, RedisBuckets
from gateway.access.caller import Resources
from gateway.access.held_bytes import HeldBytes
from gateway.access.places import Places
from gateway.access.quota_file import QuotaFile, default_path
from gateway.access.quotas import Quotas
from gateway.access.redis import LIMIT_TIMEOUT_SECONDS, RedisScripts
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
from gateway.server.board import Board
from gateway.server.grants import Grants
from gateway.server.tls import Certificate
from gateway.telemetry.captures import Captures
from gateway.telemetry.logs import log, log_writer
from gateway.telemetry.metrics import NONE, Metrics
from gateway.types.errors import require_extra

if TYPE_CHECKING:
    from gateway.telemetry.tracing import Tracing


class App:
    """`shared_folder` is where the workers of one server keep their limits and stored responses."""

    def __init__(self, config: Config, grants: Grants, shared_folder: Path | None = None) -> None:
        for model in config.models:
            for backend in model.backends:
                require_installed(backend.type)
        self.config = config
        self.metrics = Metrics()
        log_writer().on_drop = self.metrics.dropped_lines.inc
        self.board = board = Board(shared_folder) if shared_folder else None
        self.fleet = Fleet(self.metrics, config.server.workers, board.once if board else None)
        self._tracing = _tracing(config.server.otlp_endpoint)
        buckets: Buckets = FileBuckets(shared_folder) if shared_folder else MemoryBuckets()
        self._store: Store = LocalStore(config.responses, shared_folder, self.metrics.evictions)
        places = Places(shared_folder)
        if config.redis_url:
            failures = self.metrics.redis_failures
            self._store = RedisStore(config.responses, config.redis_url, failures, self.metrics.evictions)
            buckets = RedisBuckets(config.redis_url, buckets, failures)
            places.share_through(config.redis_url, failures)
        self._turns = turn_store(config, shared_folder, self.metrics)
        held, quotas = HeldBytes(config.server.max_held_bytes), _quotas(config, self.metrics)
        self._captures = captures = Captures(config.capture, self.metrics)
        self._shared = Resources(
            self.metrics, buckets, held, quotas=quotas, turns=self._turns, captures=captures, places=places
        )
        self.certificate = Certificate(config.server.tls, shared_folder) if config.server.tls else None
        self.frontend = Frontend(config.server, grants.keyring, self._shared, self._tracing)
        self._storage = ResponseStorage(self._store, config, self._shared.executor)
        self.api = create_api(self.fleet, self.frontend, self._storage)
        self._newest = grants
        self.use(config, grants)

    def use(self, config: Config, grants: Grants) -> None:
        """Of a snapshot that is verified."""
        self._verified, self._entries = grants, config.keys
        self._count_keys_from_zero(config)
        self.restrict_to(self._newest)
        if not (grants.keyring.is_open or grants.keyring.keys):
            log.warning("no_keys", problem="`keys` holds no key, so nobody is admitted")

    def restrict_to(self, newest: Grants) -> None:
        """A right holds only while both the verified snapshot and the newest one give it."""
        self._newest, verified = newest, self._verified
        self.frontend.keyring = verified.keyring.within(newest.keyring, self._entries)
        self._storage.is_on = verified.stores_responses and newest.stores_responses
        self._turns.is_on = verified.keeps_turns and newest.keeps_turns
        self._captures.share = min(verified.captured_share, newest.captured_share)

    def _count_keys_from_zero(self, config: Config) -> None:
        names = Names(config.models, config.aliases)
        keys = tuple(key for key in config.keys if not key.metrics)
        self._shared.cache_scopes.update(key.cache_scope for key in keys)
        for key in keys or [None]:
            self.metrics.count_key_from_zero(key.name if key else NONE, names.reachable(key))

    async def close(self) -> None:
        await self.fleet.close()
        await self._shared.buckets.close()
        await self._shared.quotas.close()
        await self._shared.places.close()
        await self._store.close()
        await self._turns.close()
        self._captures.close()
        if self._tracing:
            self._tracing.close()


def _quotas(config: Config, metrics: Metrics) -> Quotas:
    redis = RedisScripts(config.redis_url, LIMIT_TIMEOUT_SECONDS, metrics.redis_failures) if config.redis_url else None
    quotas = Quotas(QuotaFile(Path(config.quota_file or default_path())), redis)
    if any(key.has_quota for key in config.keys):
        quotas.open()
    return quotas


def _tracing(endpoint: str | None) -> "Tracing | None":
    if endpoint is None:
        return None
    require_extra("server.otlp_endpoint", "opentelemetry.exporter", "tracing")
    from gateway.telemetry.tracing import Tracing

    return Tracing(endpoint)
