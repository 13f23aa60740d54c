"""The routes under `/v1/responses`."""

from msgspec.structs import replace

from herder.api.fields import invalid
from herder.api.limits import MAX_INT32
from herder.api.responses.body import Order
from herder.api.responses.shapes import Json, unsupported
from herder.core.call import Flow
from herder.core.errors import InvalidRequest
from herder.pipeline.offload import prompt_bytes
from herder.server.responses.background import Background
from herder.server.responses.generation import Generation
from herder.server.responses.history import History, is_running
from herder.server.responses.journal import Journal
from herder.server.responses.paging import listing, page_query, query_word
from herder.server.responses.prompt import read_order, truncated
from herder.server.responses.resume import Follower
from herder.server.services import Services
from herder.server.token_count import count_prompt_tokens
from herder.server.visit import Access, Route, Visit
from herder.store.records import Page


def response_routes(services: Services, background: Background) -> list[Route]:
    responses = _Responses(services, background)
    return [
        Route(method, "/v1/responses" + path, handler, Access.CLIENT, endpoint="responses")
        for method, path, handler in (
            ("POST", "", responses.create),
            ("POST", "/input_tokens", responses.count_tokens),
            ("GET", "/{id}", responses.retrieve),
            ("DELETE", "/{id}", responses.delete),
            ("POST", "/{id}/cancel", responses.cancel),
            ("GET", "/{id}/input_items", responses.input_items),
        )
    ]


class _Responses:
    def __init__(self, services: Services, background: Background) -> None:
        self._services = services
        self._background = background

    async def create(self, visit: Visit) -> None:
        services = self._services
        order = await read_order(services, visit)
        if not services.store.enabled:
            if order.background:
                raise unsupported("background", "this gateway stores no responses (--history-backend none)")
            order.store = order.echo["store"] = False
        if order.background:
            return await self._create_in_background(visit, order)
        stream = order.request.stream
        generation = Generation(services, visit.call, order, visit.reply if stream else None)
        await generation.start()
        if stream:
            visit.reply.keep_open(services.settings.sse_keepalive_secs, generation.heartbeat)
        await generation.run()
        return None if stream else visit.json(generation.final)

    async def _create_in_background(self, visit: Visit, order: Order) -> None:
        journal = Journal()
        generation = Generation(self._services, replace(visit.call, flow=Flow()), order, journal)
        size = len(await visit.body()) + prompt_bytes(order.request)
        run = await self._background.start(generation, journal, size)
        if order.request.stream:
            await Follower(self._services, visit, 0).follow(run)
        else:
            visit.json(generation.writer.snapshot())

    async def count_tokens(self, visit: Visit) -> None:
        services = self._services
        order = await read_order(services, visit)
        async with services.gate.admit(visit.call):
            request = await services.tools.first_turn(order.request, visit.call)
            request = await truncated(services, request) if order.truncate else request
        count = await count_prompt_tokens(services, request, visit.call)
        visit.json({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, visit: Visit) -> None:
        if query_word(visit, "stream", "false", "true") == "false":
            return visit.json(await self._response(visit))
        after = visit.http.query.get("starting_after", "").strip()
        first = 0 if after in ("", "-1") else visit.number("starting_after", 0, 0, MAX_INT32) + 1
        follower = Follower(self._services, visit, first)
        if run := self._background.find(visit.call, _id(visit)):
            return await follower.follow(run)
        response = await self._response(visit)
        if not response["background"]:
            raise invalid("stream", "only a background response can be streamed again")
        return await follower.replay(response, self._background.elsewhere)

    async def delete(self, visit: Visit) -> None:
        await self._services.store.delete_response(visit.call, _id(visit))
        await self._stop(visit)
        visit.json({"id": _id(visit), "object": "response", "deleted": True})

    async def cancel(self, visit: Visit) -> None:
        await self._stop(visit)
        history = History(self._services, visit.call)
        response = await history.response(_id(visit))
        if not response["background"]:
            raise InvalidRequest("Only a background response can be cancelled; close the connection instead.")
        if is_running(response):
            await history.finish(response | {"status": "cancelled"})
            response = await history.response(_id(visit))
        visit.json(response)

    async def input_items(self, visit: Visit) -> None:
        query = page_query(visit)
        stored = await self._services.store.get_response(visit.call, _id(visit))
        visit.json(listing(Page.of(stored.input, **query)))

    async def _response(self, visit: Visit) -> Json:
        if run := self._background.find(visit.call, _id(visit)):
            return run.snapshot()
        stored = await History(self._services, visit.call).response(_id(visit))
        live = is_running(stored) and await self._background.elsewhere.find(visit.call, _id(visit))
        return live[1] if live else stored

    async def _stop(self, visit: Visit) -> None:
        if run := self._background.find(visit.call, _id(visit)):
            await run.cancel()
        else:
            await self._background.elsewhere.cancel(visit.call, _id(visit))


def _id(visit: Visit) -> str:
    return visit.http.match_info["id"]
