"""The Realtime API's WebSocket."""

from functools import partial

from herder.api import realtime
from herder.core.errors import HerderError, Unsupported
from herder.core.racing import first_to_end
from herder.core.request import Request
from herder.pipeline.realtime import Session, SessionRelay
from herder.server.drain_watch import DrainWatch
from herder.server.services import Services
from herder.server.sockets import ClientSocket
from herder.server.visit import Access, Route, Visit

QUERY_PASSED_ON = ("model", "intent")


def realtime_routes(services: Services, drain: DrainWatch) -> list[Route]:
    handler = partial(_relay_session, services, drain)
    return [Route("GET", realtime.PATH, handler, Access.CLIENT, endpoint=realtime.NAME, id_prefix="rt-")]


async def _relay_session(services: Services, drain: DrainWatch, visit: Visit) -> None:
    socket, call = ClientSocket(visit, services.settings.max_payload_size), visit.call
    if unknown := visit.http.query.keys() - QUERY_PASSED_ON:
        # With `call_id`, one tenant could join another's call under the gateway's key for the provider.
        name = min(unknown)[:64]
        raise Unsupported(f"The query parameter {name!r} is not served here", param=name)
    query = {name: value for name, value in visit.http.query.items() if value}
    request = Request(model=(model := services.catalog.resolve(query.get("model"))), stream=True)
    session = Session(socket, query, [name for name in socket.protocols if _holds_no_credential(name)])

    async def serve() -> None:
        # The worker starts its answers by itself, so it is the whole session that is admitted.
        async with services.gate.admit(call, model, 0):
            await services.lanes.relay(request, call, realtime.PATH, partial(SessionRelay, session=session))

    async def leave_when_idle() -> None:
        await drain.wait()
        await session.until_idle()
        socket.close_for_shutdown()

    try:
        await first_to_end(serve(), leave_when_idle())
    except HerderError as error:
        if socket.accepted:
            socket.send(realtime.error_event(error, call.id))
            if error.code == "draining":
                socket.close_for_shutdown()
        raise


def _holds_no_credential(protocol: str) -> bool:
    return protocol == realtime.PROTOCOL or protocol.startswith("openai-beta.")
