"""The routes under `/v1/conversations`."""

import time
from functools import partial

import msgspec

from herder.api.fields import Fields, check_length
from herder.api.responses.items import read_items
from herder.api.responses.shapes import Json, new_id, read_metadata
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.responses.history import History, stored_items
from herder.server.responses.paging import listing, page_query
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit
from herder.store.records import Page


def conversation_routes(services: Services) -> list[Route]:
    return [
        Route(method, "/v1/conversations" + path, partial(handler, services), Access.CLIENT)
        for method, path, handler in (
            ("POST", "", _create),
            ("GET", "/{id}", _retrieve),
            ("POST", "/{id}", _update),
            ("DELETE", "/{id}", _delete),
            ("POST", "/{id}/items", _add_items),
            ("GET", "/{id}/items", _list_items),
            ("GET", "/{id}/items/{item}", _retrieve_item),
            ("DELETE", "/{id}/items/{item}", _delete_item),
        )
    ]


async def _read(services: Services, visit: Visit) -> tuple[Fields, list[Json]]:
    body = await visit.body() or b"{}"

    def parse() -> tuple[Fields, list[Json]]:
        fields = Fields.of_body(body)
        return fields, read_items(fields, "items")

    fields, items = await services.offload.run(len(body) // PARSING_ADVANTAGE, parse)
    return fields, await History(services, visit.call).resolve(items, "items")


async def _create(services: Services, visit: Visit) -> None:
    fields, items = await _read(services, visit)
    id, now = new_id("conv"), int(time.time())
    conversation = {"id": id, "object": "conversation", "created_at": now, "metadata": read_metadata(fields)}
    body = msgspec.json.encode(conversation)
    await services.store.create_conversation(visit.call, id, body, stored_items(items))
    visit.reply.send(body)


async def _retrieve(services: Services, visit: Visit) -> None:
    visit.reply.send((await services.store.get_conversation(visit.call, visit.http.match_info["id"])).body)


async def _update(services: Services, visit: Visit) -> None:
    fields = Fields.of_body(await visit.body())
    if "metadata" not in fields.values:
        raise fields.missing("metadata")
    metadata = read_metadata(fields)
    stored = await services.store.get_conversation(visit.call, visit.http.match_info["id"])
    body = msgspec.json.encode(msgspec.json.decode(stored.body) | {"metadata": metadata})
    await services.store.update_conversation(visit.call, stored.id, body)
    visit.reply.send(body)


async def _delete(services: Services, visit: Visit) -> None:
    id = visit.http.match_info["id"]
    await services.store.delete_conversation(visit.call, id)
    visit.json({"id": id, "object": "conversation.deleted", "deleted": True})


async def _add_items(services: Services, visit: Visit) -> None:
    _, items = await _read(services, visit)
    check_length("items", items)
    added = stored_items(items)
    await services.store.append_items(visit.call, visit.http.match_info["id"], added)
    visit.json(listing(Page(added, has_more=False)))


async def _list_items(services: Services, visit: Visit) -> None:
    page = await services.store.list_items(visit.call, visit.http.match_info["id"], **page_query(visit))
    visit.json(listing(page))


async def _retrieve_item(services: Services, visit: Visit) -> None:
    path = visit.http.match_info
    visit.reply.send((await services.store.get_item(visit.call, path["id"], path["item"])).body)


async def _delete_item(services: Services, visit: Visit) -> None:
    path = visit.http.match_info
    await services.store.delete_item(visit.call, path["id"], path["item"])
    await _retrieve(services, visit)
