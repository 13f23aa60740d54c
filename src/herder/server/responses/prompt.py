"""From a body to a request that holds the whole conversation."""

from functools import partial

from msgspec.structs import replace

from herder.api.fields import invalid
from herder.api.responses.body import Order, parse_order
from herder.api.responses.served_items import ServedHistory
from herder.api.responses.shapes import Json
from herder.api.responses.transcript import as_messages
from herder.api.responses.truncation import expendable, without
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.request import Request
from herder.pipeline.jobs import context_length
from herder.pipeline.offload import MESSAGE_BYTES
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.responses.history import History
from herder.server.services import Services
from herder.server.token_count import prompt_length
from herder.server.visit import Visit

ANSWER_SHARE = 8
"""Truncation keeps one part in this many of the context for an answer of no stated length."""


async def read_order(services: Services, visit: Visit) -> Order:
    order = await parse_body(services, visit)
    await add_history(services, visit.call, order, len(await visit.body()))
    return order


async def parse_body(services: Services, visit: Visit) -> Order:
    body = await visit.body()
    return await services.offload.run(len(body) // PARSING_ADVANTAGE, partial(parse_order, body))


async def add_history(services: Services, call: Call, order: Order, body_bytes: int) -> list[Json]:
    """Gives the order's request its model and its messages, and returns the items behind those."""
    request = order.request
    request.model = services.catalog.resolve(request.model)
    items = await History(services, call).before(order) + order.items
    size = body_bytes // PARSING_ADVANTAGE + MESSAGE_BYTES * len(items)
    await services.offload.run(size, partial(_replay, order, items))
    if order.generate and not request.messages:
        raise invalid("input", "there is nothing for the model to answer", "empty_array")
    return items


def _replay(order: Order, items: list[Json]) -> None:
    order.request.messages = as_messages(order.instructions, items)
    order.tools.add_from(items)
    served = ServedHistory(items)
    order.listed, order.tools.served.approved = frozenset(served.listed), served.approved()


async def truncated(services: Services, request: Request) -> Request:
    """Drops as few of the oldest messages as leave room for the answer."""
    spans = expendable(request.messages)
    pools = await services.catalog.pools(services.catalog.resolve(request.model))
    try:
        format = await services.catalog.format_for(request.model)
    except HerderError:
        return request  # With no tokenizer, only the worker can say that a prompt is too long.
    context = max(context_length(worker.info, format) for pool in pools for worker in pool.members)
    room = context - min(request.sampling.max_tokens or context // ANSWER_SHARE, context // 2)

    def dropping(count: int) -> Request:
        return replace(request, messages=without(request.messages, spans[:count]))

    if not spans or await prompt_length(services, request) <= room:
        return request
    least, most = 1, len(spans)
    while least < most:
        middle = (least + most) // 2
        if await prompt_length(services, dropping(middle)) <= room:
            most = middle
        else:
            least = middle + 1
    return dropping(least)
