"""The Responses API on a WebSocket. One stream's responses run in order, and streams side by side."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from itertools import count

from msgspec.structs import replace
from websockets.frames import CloseCode

from herder.api.fields import Fields
from herder.api.responses.body import Order
from herder.api.responses.socket_events import as_messages, error_message, read_create, read_stream_id
from herder.core.call import Call
from herder.core.errors import HerderError, internal_error
from herder.core.events import Usage
from herder.core.racing import first_to_end
from herder.server.drain_watch import DrainWatch
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.responses.generation import Generation
from herder.server.responses.prompt import add_history
from herder.server.responses.recall import Recall, Turn
from herder.server.services import Services
from herder.server.sockets import ClientSocket
from herder.server.visit import Access, Route, Visit

log = logging.getLogger(__name__)

MAX_UNFINISHED = 64
LIFETIME_SECS = 3600.0
"""The key is checked only in the handshake, so a socket must not last for ever."""


def socket_route(services: Services, drain: DrainWatch) -> Route:
    async def serve(visit: Visit) -> None:
        socket = ClientSocket(visit, services.settings.max_payload_size)
        services.gate.refuse_if_draining()
        await socket.accept()
        connection = _Connection(services, visit.call, socket)
        visit.reply.keep_open(services.settings.sse_keepalive_secs, connection.heartbeat)
        await connection.serve(drain)

    return Route("GET", "/v1/responses", serve, Access.CLIENT, endpoint="responses")


class _Ended(Exception):
    """Cancels the responses that are unfinished."""


class _Stream:
    """The `Output` of one `stream_id`."""

    def __init__(self, socket: ClientSocket, id: str | None) -> None:
        self._socket = socket
        self.id = id
        self.turn = asyncio.Lock()
        self.unfinished = 0
        self.generation: Generation | None = None

    def write(self, events: bytes) -> None:
        for message in as_messages(events, self.id):
            self._socket.send(message)

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        self._socket.send(body)


class _Connection:
    def __init__(self, services: Services, call: Call, socket: ClientSocket) -> None:
        self._services = services
        self._call = call
        self._socket = socket
        self._recall = Recall(socket.max_bytes)
        self._streams: dict[str | None, _Stream] = {}
        self._numbers = count(1)
        self._unfinished_bytes = 0
        self._idle = asyncio.Event()
        self._expired = False

    async def serve(self, drain: DrainWatch) -> None:
        try:
            async with asyncio.TaskGroup() as responses:
                await first_to_end(self._read(responses), self._retire(drain))
                raise _Ended
        except* _Ended:
            pass

    def heartbeat(self) -> None:
        for stream in self._streams.values():
            if stream.generation:
                stream.generation.heartbeat()

    async def _retire(self, drain: DrainWatch) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LIFETIME_SECS):
                await drain.wait()
        self._expired = not self._services.gate.draining
        while self._streams:
            self._idle.clear()
            await self._idle.wait()
        if self._expired:
            self._socket.close_with(CloseCode.GOING_AWAY, "The connection has reached its age limit")
        else:
            self._socket.close_for_shutdown()

    async def _read(self, responses: asyncio.TaskGroup) -> None:
        offload = self._services.offload
        while received := await self._socket.receive():
            size, stream_id = len(received[0]), None
            try:
                body = await self._services.hooks.request(self._call, received[0])
                event = await offload.run(size // PARSING_ADVANTAGE, partial(Fields.of_body, body))
                stream_id = read_stream_id(event)
                order = await offload.run(size // PARSING_ADVANTAGE, partial(read_create, event))
                responses.create_task(self._take_turn(self._join(stream_id, size), order, size))
            except HerderError as error:
                self._socket.send(error_message(error, stream_id))
            await self._socket.flushed()
            await asyncio.sleep(0)  # Messages that have already arrived would otherwise hold the loop.

    def _join(self, stream_id: str | None, size: int) -> _Stream:
        self._services.gate.refuse_if_draining()
        if self._expired:
            message = f"A connection lasts {LIFETIME_SECS / 60:g} minutes; open a new one"
            raise HerderError(message, status=400, code="websocket_connection_limit_reached")
        unfinished = sum(stream.unfinished for stream in self._streams.values())
        if unfinished >= MAX_UNFINISHED or self._unfinished_bytes + size > self._socket.max_bytes:
            message = (
                f"A connection holds at most {MAX_UNFINISHED} unfinished responses, "
                f"of {self._socket.max_bytes} bytes in all"
            )
            raise HerderError(message, status=429, code="too_many_responses", retry_after=1)
        stream = self._streams.setdefault(stream_id, _Stream(self._socket, stream_id))
        stream.unfinished += 1
        self._unfinished_bytes += size
        return stream

    async def _take_turn(self, stream: _Stream, order: Order, size: int) -> None:
        try:
            async with stream.turn:
                await self._respond(stream, order, size)
        finally:
            self._unfinished_bytes -= size
            stream.unfinished -= 1
            if not stream.unfinished:
                del self._streams[stream.id]
                self._idle.set()

    async def _respond(self, stream: _Stream, order: Order, size: int) -> None:
        services, call, generation = self._services, self._fresh_call(), None
        order.store = order.echo["store"] = order.store and services.store.enabled
        try:
            if before := self._recall.find(order.previous_response_id):
                size += len(before.items)
                await services.offload.run(size // PARSING_ADVANTAGE, partial(before.precede, order))
            context = await add_history(services, call, order, size)
            generation = Generation(services, call, order, stream)
            await generation.start()
            stream.generation = generation
            await generation.run()
            if generation.final and not order.store:
                # No `await` since its last event, or another stream could ask for it too soon.
                self._recall.keep(stream.id, Turn.of(order, context, generation.final))
        except Exception as cause:
            if not isinstance(cause, HerderError):
                log.exception("Request %s failed", call.id, extra=call.logged)
            if not (generation and generation.final):
                error = cause if isinstance(cause, HerderError) else internal_error(call.id)
                self._socket.send(error_message(error, stream.id))
        finally:
            stream.generation = None

    def _fresh_call(self) -> Call:
        id = f"{self._call.id}-{next(self._numbers)}"
        return replace(
            self._call,
            id=id,
            forwarded={**self._call.forwarded, "x-request-id": id},
            deadline=time.monotonic() + self._services.settings.request_timeout_secs,
            usage=Usage(),
        )
