"""`/openapi.json`, made from the routes themselves."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from herder import __version__
from herder.server.summaries import SUMMARIES
from herder.server.visit import Access, Route, Visit

Json = dict[str, Any]

PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
SOCKETS = ("/v1/realtime", "/v1/responses")
FORMS = ("/v1/audio/transcriptions",)
SECURITY: dict[Access, list[Json]] = {
    Access.PUBLIC: [],
    Access.CLIENT: [{"clientKey": []}, {"clientKeyHeader": []}],
    Access.ADMIN: [{"adminKey": []}],
}
SCHEMES = {
    "clientKey": {
        "type": "http",
        "scheme": "bearer",
        "description": "A client's key, if the gateway has any.",
    },
    "clientKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "adminKey": {"type": "http", "scheme": "bearer", "description": "An administrator's key or token."},
}
FORM = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": {"type": "string", "format": "binary"}, "model": {"type": "string"}},
}


def openapi_route(others: Sequence[Route]) -> Route:
    async def answer(visit: Visit) -> None:
        visit.reply.send(document)

    route = Route("GET", "/openapi.json", answer, Access.PUBLIC)
    document = msgspec.json.encode(_document([*others, route]))
    return route


def _document(routes: Sequence[Route]) -> Json:
    paths: dict[str, Json] = {}
    for route in routes:
        path = PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Herder", "version": __version__},
        "paths": paths,
        "components": {"securitySchemes": SCHEMES},
    }


def _operation(route: Route, path: str) -> Json:
    name = f"{route.method} {path}"
    upgrades = route.method == "GET" and path in SOCKETS
    operation: Json = {
        "operationId": re.sub(r"\W+", "_", name.lower()).strip("_") + "_" * path.endswith("/"),
        "summary": SUMMARIES.get(name, name),
        "tags": [route.access.value],
        "security": SECURITY[route.access],
        "parameters": [
            {"name": each, "in": "path", "required": True, "schema": {"type": "string"}}
            for each in PARAMETER.findall(path)
        ],
        "responses": {
            **({"101": {"description": "A WebSocket"}} if upgrades else {"2XX": {"description": "Success"}}),
            "default": {"description": "An error"},
        },
    }
    if path in FORMS:
        operation["requestBody"] = {"content": {"multipart/form-data": {"schema": FORM}}}
    elif route.method in ("POST", "PUT", "PATCH"):
        operation["requestBody"] = {"content": {"application/json": {"schema": {"type": "object"}}}}
    return operation
