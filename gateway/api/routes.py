"""The route table. Unknown paths get an error in OpenAI's format."""

from collections.abc import Awaitable
from functools import partial
from typing import Any, cast

from litestar import Litestar, Request, Response, asgi
from litestar.config.cors import CORSConfig
from litestar.exceptions import HTTPException
from litestar.handlers import ASGIRouteHandler, HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from gateway.access.caller import Caller
from gateway.api.admin.openapi import openapi_route
from gateway.api.admin.status import admin_status, health_routes
from gateway.api.admin.ui import ui_routes
from gateway.api.anthropic.errors import anthropic_error
from gateway.api.anthropic.messages import CountRequest, MessagesRequest, count_tokens
from gateway.api.http.exchange import QUICKLY_SCANNED_BYTES, Exchange
from gateway.api.http.frontend import Frontend, Route, internal_error
from gateway.api.http.origins import listed_origins
from gateway.api.http.parsing import Body, Json
from gateway.api.http.wire import ErrorFormat, error_body, openai_error
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.key import get_key
from gateway.api.openai.models import get_model, list_models
from gateway.api.openai.response_routes import (
    count_input_tokens,
    create_response,
    delete_response,
    get_response,
    list_input_items,
    refuse_to_compact,
)
from gateway.api.openai.response_storage import ResponseStorage
from gateway.api.openai.responses import CompactRequest, InputTokensRequest, ResponseRequest
from gateway.api.openai.tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize, tokenizer_info
from gateway.api.protocol import serve_generation
from gateway.api.retrieval.embeddings import EmbeddingRequest
from gateway.api.retrieval.rerank import RerankRequest
from gateway.api.retrieval.serve import PoolingBody, serve_pooling
from gateway.api.tgi.errors import tgi_error
from gateway.api.tgi.generate import CompatRequest, GenerateRequest, StreamRequest
from gateway.api.tgi.model import has_inputs, info, tokenize_inputs
from gateway.fleet.fleet import Fleet
from gateway.telemetry.logs import log_internal_error
from gateway.types.errors import ApiError


def _keyed_routes(fleet: Fleet, frontend: Frontend, storage: ResponseStorage) -> list[Route]:
    def post(path: str, summary: str, body: type[Any], errors: ErrorFormat = openai_error) -> Route:
        serve = serve_pooling if issubclass(body, PoolingBody) else serve_generation
        return Route("POST", path, summary, partial(serve, body, fleet), body, errors, runs_model=True)

    def counting(path: str, summary: str, body: type[Body], handler: Any, errors: ErrorFormat = openai_error) -> Route:
        return Route("POST", path, summary, partial(handler, fleet), body, errors)

    respond, stored = partial(create_response, storage, fleet), "/v1/responses/{id:str}"
    count_input = partial(count_input_tokens, storage)
    return [
        post("/v1/chat/completions", "OpenAI's chat completions", ChatRequest),
        post("/v1/completions", "OpenAI's completions", CompletionRequest),
        Route("POST", "/v1/responses", "OpenAI's responses", respond, ResponseRequest, runs_model=True),
        counting("/v1/responses/input_tokens", "The length of a prompt", InputTokensRequest, count_input),
        Route("POST", "/v1/responses/compact", "Not served: always a 400", refuse_to_compact, CompactRequest),
        Route("GET", stored, "A stored response", partial(get_response, storage)),
        Route("DELETE", stored, "Deletes a stored response", partial(delete_response, storage)),
        Route("GET", f"{stored}/input_items", "The conversation that it answered", partial(list_input_items, storage)),
        post("/v1/embeddings", "OpenAI's embeddings", EmbeddingRequest),
        post("/v1/rerank", "Documents by their relevance to a query", RerankRequest),
        post("/v2/rerank", "The same, for Cohere's v2 client", RerankRequest),
        Route("GET", "/v1/models", "The models and aliases that the key may use", partial(list_models, fleet)),
        Route("GET", "/v1/models/{name:path}", "One model", partial(get_model, fleet)),
        Route("GET", "/v1/key", "The caller's own limits and use", partial(get_key, fleet)),
        counting("/tokenize", "The tokens that a model gets for a request", TokenizeRequest, _tokenize),
        counting("/detokenize", "The text of token ids", DetokenizeRequest, detokenize),
        Route("GET", "/tokenizer_info", "A model's special tokens and chat template", partial(tokenizer_info, fleet)),
        post("/v1/messages", "Anthropic's messages", MessagesRequest, anthropic_error),
        counting("/v1/messages/count_tokens", "The length of a prompt", CountRequest, count_tokens, anthropic_error),
        post("/", "TGI's generation, streamed or not", CompatRequest, tgi_error),
        post("/generate", "TGI's generation", GenerateRequest, tgi_error),
        post("/generate_stream", "TGI's stream", StreamRequest, tgi_error),
        Route("GET", "/info", "The model behind TGI's routes, and its limits", partial(info, fleet), errors=tgi_error),
        Route(
            "GET",
            "/admin/status",
            "Each replica's state, load and checks",
            partial(admin_status, fleet, frontend),
            is_polled=True,
        ),
    ]


def create_api(fleet: Fleet, frontend: Frontend, storage: ResponseStorage) -> ASGIApp:
    origins = listed_origins(frontend.config)
    keyed = [_handler_for(route, frontend) for route in _keyed_routes(fleet, frontend, storage)]
    respond = partial(_error_response, frontend)
    app = Litestar(
        [*keyed, *health_routes(fleet, frontend, fleet.metrics), ui_routes(), openapi_route],
        exception_handlers={Exception: respond, HTTPException: respond},
        cors_config=CORSConfig(allow_origins=origins, expose_headers=["*"]) if origins else None,
        openapi_config=None,
        logging_config=None,
    )

    def with_head(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Litestar has no HEAD for a GET. In a copy of the scope, so that uvicorn still leaves the body out."""
        scope["state"]["send"] = send
        return app(cast(Scope, {**scope, "method": "GET"}) if scope.get("method") == "HEAD" else scope, receive, send)

    return with_head


def _handler_for(route: Route, frontend: Frontend) -> ASGIRouteHandler | HTTPRouteHandler:
    """Raw ASGI, since Litestar's responses cost more for each token, and go on when their client has left."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, frontend.config, route.errors)
        if scope.get("method") == route.method:
            await frontend.serve(route, exchange)
        else:
            message = f"{route.path} takes POST." + (" The page for a browser is /ui." if route.path == "/" else "")
            await exchange.fail(ApiError(405, "method_not_allowed", message, headers={"allow": "POST"}))

    async def give_serve() -> ASGIApp:
        return serve

    paths = list({route.path: None, route.path.replace("/v1/", "/"): None})  # a base URL for LiteLLM has no /v1
    if route.method == "POST":
        return asgi(paths, body=route.body, summary=route.summary, copy_scope=False)(serve)
    # Litestar's ASGI routes cannot have a parameter in their path.
    return HTTPRouteHandler(paths, http_method=route.method, summary=route.summary, status_code=200)(give_serve)


async def _tokenize(fleet: Fleet, exchange: Exchange, caller: Caller) -> object:
    is_tgis = await caller.run(partial(has_inputs, exchange.body), inline=len(exchange.body) <= QUICKLY_SCANNED_BYTES)
    return await (tokenize_inputs if is_tgis else tokenize)(fleet, exchange, caller)


def _error_response(frontend: Frontend, request: Request[Any, Any, Any], error: Exception) -> Response[Json]:
    if isinstance(error, HTTPException) and error.status_code < 500:
        refusal = ApiError(error.status_code, "invalid_request", error.detail, headers=error.headers)
        error = _unknown_url(request) if error.status_code == 404 else refusal
        path, headers = request.scope["path"], dict(request.scope["headers"])
        error.headers["x-request-id"] = frontend.log_unrouted(path, headers, error)
    elif not isinstance(error, ApiError):
        log_internal_error(error)
        error = internal_error()
    return Response(error_body(error), status_code=error.status, headers=error.headers)


def _unknown_url(request: Request[Any, Any, Any]) -> ApiError:
    path = request.scope["path"]
    if path.startswith("/v1/"):
        known = [route.path[3:] for route in request.app.routes if route.path[:4] == "/v1/" and "{" not in route.path]
        hint = f"Under /v1 are {', '.join(known[:-1])} and {known[-1]}."
    else:
        hint = "/openapi.json lists the routes, and the page for a browser is /ui."
    return ApiError(404, "unknown_url", f"There is no route {path[:200]}. {hint}")
