"""The routes of the Messages API other than `/v1/messages`, which is served like any generating dialect."""

from functools import partial

from herder.api.fields import Fields
from herder.api.messages.dialect import read_exchange
from herder.api.messages.errors import error_body
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.served import leave_unhosted_to_workers
from herder.server.services import Services
from herder.server.token_count import count_prompt_tokens
from herder.server.visit import Access, Route, Visit


def messages_routes(services: Services) -> list[Route]:
    return [Route("POST", "/v1/messages/count_tokens", partial(_count, services), Access.CLIENT, error_body)]


async def _count(services: Services, visit: Visit) -> None:
    body = await visit.body()
    size = len(body) // PARSING_ADVANTAGE
    exchange = await services.offload.run(size, lambda: read_exchange(Fields.of_body(body)))
    request = exchange.request
    leave_unhosted_to_workers(services, request)
    relayable = None if request.served else body
    if request.served:
        async with services.gate.admit(visit.call):
            request = await services.tools.first_turn(request, visit.call)
    visit.json({"input_tokens": await count_prompt_tokens(services, request, visit.call, relayable)})
