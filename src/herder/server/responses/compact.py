"""`POST /v1/responses/compact`. It stores nothing: the reply holds all that a later request needs."""

from functools import partial

from msgspec.structs import replace

from herder.api.responses.body import Order
from herder.api.responses.compaction import compacted, refusals, summary_request
from herder.api.responses.shapes import Json, unsupported
from herder.api.responses.transcript import as_messages
from herder.api.responses.writer import ResponseWriter
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.events import Usage
from herder.core.request import Request
from herder.pipeline.offload import prompt_bytes
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.responses.prompt import add_history, parse_body, truncated
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit


def compact_route(services: Services) -> Route:
    handler = partial(_compact, services)
    return Route("POST", "/v1/responses/compact", handler, Access.CLIENT, endpoint="responses")


async def _compact(services: Services, visit: Visit) -> None:
    order = await parse_body(services, visit)
    if order.request.stream or order.background:
        raise unsupported("background" if order.background else "stream", "a compaction comes as one reply")
    history = await add_history(services, visit.call, order, len(await visit.body()))
    request = summary_request(order.request)
    size = prompt_bytes(request, urls=False)
    try:
        async with services.gate.admit(visit.call, request.model or "", request):
            response = await _summarize(services, visit.call, order, request)
    except HerderError as error:
        if error.param == "messages":
            error.param = "input"
        raise
    reply = partial(compacted, history, response)
    visit.json(await services.offload.run(size // PARSING_ADVANTAGE, reply))


async def _summarize(services: Services, call: Call, order: Order, request: Request) -> Json:
    """A model that calls a tool is refused it, and has one more try."""
    usage = Usage()

    async def ask(request: Request) -> Json:
        writer = ResponseWriter(order, None)
        request = await truncated(services, request) if order.truncate else request
        usage.add(await services.lanes.generate(request, call, writer))
        return writer.completed(usage)

    response = await ask(request)
    if response["status"] == "completed" and (outputs := refusals(response)):
        refused = as_messages(None, response["output"] + outputs)
        return await ask(replace(request, messages=request.messages + refused))
    return response
