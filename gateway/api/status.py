"""The routes that describe the gateway: its models, its health, its metrics and its replicas."""

import time

from litestar import Request, Response, get
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.api.parsing import Json
from gateway.api.traffic import Traffic
from gateway.config.schema import KeyConfig
from gateway.errors import ApiError
from gateway.fleet.fleet import Fleet
from gateway.fleet.served import ServedModel
from gateway.routing.replica import Replica
from gateway.telemetry.metrics import Metrics

AnyRequest = Request[object, object, State]


def status_routes(fleet: Fleet, traffic: Traffic, metrics: Metrics) -> list[HTTPRouteHandler]:
    started = int(time.time())

    def key_of(request: AnyRequest) -> KeyConfig | None:
        return traffic.keyring.authenticate(request.headers.get("authorization", "").encode("latin-1"))

    def card(model: ServedModel) -> Json:
        about = {"id": model.config.name, "object": "model", "created": started, "owned_by": "verbatim-gateway"}
        return about | {"max_model_len": model.context_length}

    @get("/v1/models")
    async def models(request: AnyRequest) -> Json:
        return {"object": "list", "data": [card(model) for model in fleet.allowed(key_of(request))]}

    @get("/v1/models/{name:path}")
    async def model(request: AnyRequest) -> Json:
        return card(fleet.find(request.path_params["name"].removeprefix("/"), key_of(request)))

    @get("/healthz")
    async def healthz() -> Json:
        return {"status": "ok"}

    @get("/readyz")
    async def readyz() -> Response[Json]:
        status = "draining" if traffic.is_draining else "ready" if fleet.is_ready else "no verified replica"
        return Response({"status": status}, status_code=200 if status == "ready" else 503)

    @get("/metrics", sync_to_thread=True)
    def metrics_page() -> Response[bytes]:
        return Response(metrics.render(), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    @get("/admin/status")
    async def admin_status(request: AnyRequest) -> Json:
        if (key := key_of(request)) and not key.admin:
            raise ApiError(403, "admin_key_required", "This route needs a key with `admin: true`.")
        return {"draining": traffic.is_draining, "models": [_model_status(each) for each in fleet.models.values()]}

    return [models, model, healthz, readyz, metrics_page, admin_status]


def _model_status(model: ServedModel) -> Json:
    return {
        "name": model.config.name,
        "model": model.config.model,
        "queued": model.pool.waiting,
        "findings": model.findings,
        "replicas": [_replica_status(replica) for replica in model.pool.replicas],
    }


def _replica_status(replica: Replica) -> Json:
    return {
        "name": replica.name,
        **{name: getattr(replica.config, name) for name in ("type", "url", "tier", "quantization")},
        **{
            name: getattr(replica, name)
            for name in ("state", "problem", "suspect", "in_flight", "capacity", "findings")
        },
        "context_length": replica.window.context_length if replica.window else None,
    }
