"""/openapi.json, from the route table. Litestar's own generator leaves raw ASGI routes out."""

from importlib.metadata import version
from typing import Any

import msgspec
from litestar import Request, get
from litestar.routes import ASGIRoute, HTTPRoute

from gateway.api.http.parsing import Json


@get("/openapi.json", summary="This description")
async def openapi_route(request: Request[Any, Any, Any]) -> Json:
    paths: dict[str, Json] = {route.path_format: {} for route in request.app.routes}
    schemas: Json = {}
    for route in request.app.routes:
        names = [{"name": name, "in": "path", "required": True, "schema": {}} for name in route.path_parameters]
        common = {"parameters": names, "responses": {"200": {"description": "OK"}}}
        if isinstance(route, ASGIRoute):
            about = route.route_handler.opt
            (body,), used = msgspec.json.schema_components([about["body"]], ref_template="#/components/schemas/{name}")
            schemas |= used
            content = {"content": {"application/json": {"schema": body}}}
            paths[route.path_format]["post"] = common | {"summary": about["summary"], "requestBody": content}
        elif isinstance(route, HTTPRoute):
            for method in route.methods - {"OPTIONS"}:
                summary = route.route_handler_map[method][0].summary
                paths[route.path_format][method.lower()] = common | {"summary": summary}
    info = {"title": "Verbatim Gateway", "version": version("verbatim-gateway")}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
