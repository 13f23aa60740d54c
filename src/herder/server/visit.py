"""What a route is, and what its handler is given."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from herder.api.openai_errors import error_body
from herder.core.call import Call
from herder.core.errors import HerderError, InvalidRequest
from herder.server.bodies import Bodies
from herder.server.incoming import Incoming
from herder.server.reply import Reply


class Visit:
    """One HTTP request and its reply. A handler answers through `reply`, or raises a `HerderError`."""

    __slots__ = ("_bodies", "_body", "call", "fail_stream", "farewell", "http", "reply")

    def __init__(self, http: Incoming, call: Call, reply: Reply, bodies: Bodies) -> None:
        self.http = http
        self.call = call
        self.reply = reply
        self._bodies = bodies
        self._body = b""
        self.fail_stream: Callable[[HerderError], None] | None = None
        """Tells a stream that has started of an error. A handler that streams sets it first."""
        self.farewell: Callable[[], Awaitable[None]] | None = None
        """Closes a WebSocket."""

    async def body(self) -> bytes:
        if not self._body:
            self._body = await self._bodies.read(self.http)
        return self._body

    def number(self, name: str, default: int, lowest: int, highest: int) -> int:
        """A whole number from the query string."""
        text = self.http.query.get(name, "").strip() or str(default)
        if not (text.isascii() and text.isdigit() and len(text) < 20 and lowest <= int(text) <= highest):
            raise InvalidRequest(f"{name} must be a whole number from {lowest} to {highest}", param=name)
        return int(text)

    def json(self, value: object, status: int = 200) -> None:
        self.reply.send(msgspec.json.encode(value), status)

    def close(self) -> None:
        self._bodies.release(self._body)
        self._body = b""
        self.fail_stream = self.farewell = None
        self.reply.close()


class Access(enum.Enum):
    PUBLIC = "public"
    CLIENT = "client"
    ADMIN = "admin"


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[Visit], Awaitable[None]]
    access: Access
    error_body: Callable[[HerderError], bytes] = error_body
    endpoint: str = ""
    id_prefix: str = "req-"
