"""The routes that describe the gateway: its health, its metrics and its replicas."""

from collections.abc import Iterator
from typing import Any

from litestar import Request, Response, get
from litestar.handlers import HTTPRouteHandler
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from gateway.access.caller import Caller
from gateway.api.admin.key_use import key_use
from gateway.api.http.exchange import Exchange
from gateway.api.http.frontend import Frontend
from gateway.api.http.origins import refuse_other_sites
from gateway.api.http.parsing import Json
from gateway.config.schema import AliasConfig, Defaults
from gateway.fleet.fleet import Fleet
from gateway.fleet.hosted import HostedModel
from gateway.fleet.served import ChatModel, ServedModel
from gateway.replicas.replica import Replica
from gateway.telemetry.metrics import Metrics
from gateway.types.errors import ApiError
from gateway.verify.replies import reply_samples


class _WithoutKeys:
    """The series that anyone may read."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        return (family for family in self._metrics.collect() if not family.name.startswith("gateway_key_"))


def health_routes(fleet: Fleet, frontend: Frontend, metrics: Metrics) -> list[HTTPRouteHandler]:
    @get("/healthz", summary="200 while the process runs")
    async def healthz() -> Json:
        return {"status": "ok"}

    @get(["/readyz", "/health"], summary="200 while some model can be served")
    async def readyz() -> Response[Json]:
        status = "draining" if frontend.is_draining else "ready" if fleet.is_ready else "no verified replica"
        if status == "no verified replica" and _is_starting(fleet):
            status = "starting"
        return Response({"status": status}, status_code=200 if status == "ready" else 503)

    @get("/metrics", summary="Prometheus metrics", sync_to_thread=True)
    def metrics_page(request: Request[Any, Any, Any]) -> Response[bytes]:
        headers = dict(request.scope["headers"])
        if frontend.keyring.is_open:
            refuse_other_sites(headers, frontend.config)
        shows_keys = frontend.keyring.may_read_usage(headers)
        page = metrics.render() if shows_keys else generate_latest(_WithoutKeys(metrics))
        return Response(page, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    return [healthz, readyz, metrics_page]


def _is_starting(fleet: Fleet) -> bool:
    groups = [group for model in fleet.models.values() for group in model.groups.values()]
    states = {replica.state for group in groups for replica in group.replicas}
    return fleet.names.is_starting or "starting" in states or not all(group.is_resolved for group in groups)


async def admin_status(fleet: Fleet, frontend: Frontend, exchange: Exchange, caller: Caller) -> Json:
    if caller.key and not caller.key.admin:
        raise ApiError(403, "admin_key_required", "This route needs a key with `admin: true`.")
    return {
        "starting": fleet.names.is_starting,
        "draining": frontend.is_draining,
        "config": frontend.config_file,
        "models": [_model_status(each) for each in fleet.models.values()],
        "hosted": [_hosted_status(each) for each in fleet.hosted.values()],
        "aliases": [_alias_status(each) for each in fleet.names.aliases.values()],
        **(await key_use(frontend.keyring, caller) if exchange.query.get("keys") == "true" else {}),
    }


def _model_status(model: ServedModel) -> Json:
    analysis = model.prompter.format if isinstance(model, ChatModel) else None
    own = model.provenance[model.config.name]
    return {
        "name": model.config.name,
        "model": model.config.model,
        "task": model.tokenizer.files.task,
        "replies": analysis and reply_samples(analysis),
        "defaults": _given(model.config.defaults),
        "adapters": [adapter.name for adapter in model.config.adapters],
        "require_agreement": model.config.require_agreement,
        "queued": model.scheduler.waiting,
        "findings": model.findings,
        "replicas": [_replica_status(each) | {"provenance": own.get(each.name)} for each in model.scheduler.replicas],
    }


def _hosted_status(model: HostedModel) -> Json:
    about = {"name": model.config.name, "url": model.upstream.url, "model": model.upstream.model, "task": model.task}
    return about | {"defaults": _given(model.config.defaults), "in_flight": model.open_requests}


def _alias_status(alias: AliasConfig) -> Json:
    return {"name": alias.name, "to": alias.weights, "fallbacks": alias.fallbacks, "defaults": _given(alias.defaults)}


def _given(defaults: Defaults | None) -> Json:
    return {name: value for name, value in asdict(defaults or Defaults()).items() if value not in (None, {})}


def _replica_status(replica: Replica) -> Json:
    about = {name: getattr(replica.config, name) for name in ("type", "url", "tier", "quantization")}
    about |= {name: getattr(replica, name) for name in ("state", "suspect", "in_flight", "capacity")}
    about |= {name: getattr(replica.status, name) for name in ("health", "problem", "findings")}
    about["outside_load"] = round(replica.outside_load, 1)
    about |= {"adapters": sorted(replica.status.adapters), "divergence": replica.divergence}
    length = replica.window.context_length if replica.window else None
    return {"name": replica.name, **about, "context_length": length}
