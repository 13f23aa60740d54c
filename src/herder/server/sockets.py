"""The client's end of a WebSocket, and the word that tells open ones of a shutdown."""

import asyncio

from aiohttp import WSCloseCode, WSMsgType, hdrs, web

from herder.core.errors import HerderError
from herder.pipeline.gate import Gate
from herder.server.visit import Visit

MAX_MESSAGE_BYTES = 64 * 2**20
DRAIN_POLL_SECS = 0.1


class ClientSocket:
    """Until `accept`, an error still reaches the client as an HTTP reply. `Reply.finish` closes it."""

    def __init__(self, visit: Visit, max_payload_size: int) -> None:
        self._reply = visit.reply
        self.max_bytes = min(max_payload_size, MAX_MESSAGE_BYTES)
        headers = visit.http.headers.copy()
        # aiohttp would log the subprotocols that it does not know, and one of them may hold a key.
        offers = ",".join(headers.popall(hdrs.SEC_WEBSOCKET_PROTOCOL, ()))
        self.protocols = [name for offer in offers.split(",") if (name := offer.strip())]
        self._http = visit.http.clone(headers=headers)
        self._socket = web.WebSocketResponse(
            autoclose=False, compress=False, max_msg_size=self.max_bytes + 1, decode_text=False
        )
        self._socket.headers["x-request-id"] = visit.call.id
        self._call = visit.call
        self.send = self._reply.send_message
        self.flushed = self._reply.flushed
        self.close_with = self._reply.close_with
        if not self._socket.can_prepare(self._http):
            self._reply.add_header("upgrade", "websocket")
            message = f"GET {visit.http.path} takes only a WebSocket handshake"
            raise HerderError(message, status=426, code="upgrade_required")

    @property
    def accepted(self) -> bool:
        return self._socket.prepared

    async def accept(self, protocol: str | None = None) -> None:
        if protocol:
            self._socket.headers[hdrs.SEC_WEBSOCKET_PROTOCOL] = protocol
        if self._call.worker_id:
            self._socket.headers["x-smg-routed-worker-id"] = self._call.worker_id
        self._reply.upgraded(self._socket)
        await self._socket.prepare(self._http)

    async def receive(self) -> tuple[bytes, bool] | None:
        """A message and whether it is binary, or None once the client has closed."""
        message = await self._socket.receive()
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            return message.data, message.type is WSMsgType.BINARY
        self.close_with(WSCloseCode.OK)
        return None

    def close_for_shutdown(self) -> None:
        self.close_with(WSCloseCode.GOING_AWAY, "The gateway is shutting down")


class DrainWatch:
    """One timer for all open sockets, which runs only while there are any."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._began = asyncio.Event()
        self._waiting = 0
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        self._waiting += 1
        try:
            if self._timer is None:
                self._check()
            await self._began.wait()
        finally:
            self._waiting -= 1

    def _check(self) -> None:
        self._timer = None
        if self._gate.draining:
            self._began.set()
        elif self._waiting:
            self._timer = asyncio.get_running_loop().call_later(DRAIN_POLL_SECS, self._check)
