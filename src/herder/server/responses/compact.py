"""`POST /v1/responses/compact`. It stores nothing: the reply holds all that a later request needs."""

from functools import partial

from herder.api.responses.compaction import compacted, summary_request
from herder.api.responses.shapes import unsupported
from herder.api.responses.writer import ResponseWriter
from herder.core.errors import HerderError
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
    request, writer = summary_request(order.request), ResponseWriter(order, None)
    size = prompt_bytes(request, urls=False)
    try:
        async with services.gate.admit(visit.call, request.model or "", size):
            request = await truncated(services, request) if order.truncate else request
            usage = await services.lanes.generate(request, visit.call, writer)
    except HerderError as error:
        if error.param == "messages":
            error.param = "input"
        raise
    reply = partial(compacted, history, writer.completed(usage))
    visit.json(await services.offload.run(size // PARSING_ADVANTAGE, reply))
