"""The routes that describe what is served."""

from functools import partial

from herder.core.errors import NotFound, Unavailable
from herder.engines.base import Engine
from herder.engines.redaction import redacted_json
from herder.fleet.health import within
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

ENGINE_REPLY_SECS = 20.0


def model_routes(services: Services) -> list[Route]:
    return [
        Route("GET", "/v1/models", partial(_list_models, services), Access.CLIENT),
        Route("GET", "/v1/models/{model:.+}", partial(_show_model, services), Access.CLIENT),
        Route("GET", "/get_model_info", partial(_model_info, services), Access.CLIENT),
        Route("GET", "/get_server_info", partial(_server_info, services), Access.ADMIN),
    ]


def _card(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "self_hosted"}


async def _list_models(services: Services, visit: Visit) -> None:
    if not (names := services.catalog.names()) and not services.catalog.takes_any_name:
        raise Unavailable("No worker has come up yet", code="no_models_available", retry_after=1)
    visit.json({"object": "list", "data": [_card(name) for name in names]})


async def _show_model(services: Services, visit: Visit) -> None:
    name = visit.http.match_info["model"]
    if name not in services.catalog.names():
        raise NotFound(f"The model {name!r} is not served here", code="model_not_found", param="model")
    visit.json(_card(name))


def _any_engine(services: Services, visit: Visit) -> Engine:
    name = visit.http.query.get("model")
    model = services.catalog.resolve(name) if name else None
    for member in services.fleet.members.values():
        if member.available and member.engine and (model is None or model in member.names):
            visit.call.worker_id = member.worker.id
            return member.engine
    raise Unavailable("No worker is available", code="no_available_workers", retry_after=1)


async def _model_info(services: Services, visit: Visit) -> None:
    visit.json(redacted_json(await within(ENGINE_REPLY_SECS, _any_engine(services, visit).model_info())))


async def _server_info(services: Services, visit: Visit) -> None:
    visit.json(redacted_json(await within(ENGINE_REPLY_SECS, _any_engine(services, visit).server_info())))
