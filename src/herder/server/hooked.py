"""A visit that passes through plugins' hooks."""

from herder.core.call import Call
from herder.plugins.hooks import Hooks
from herder.server.bodies import Bodies
from herder.server.incoming import Incoming
from herder.server.reply import Reply
from herder.server.visit import Route, Visit


class HeldReply(Reply):
    """Keeps a whole body back while `holding`."""

    holding = True
    held: tuple[bytes, int, str] | None = None

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        if self.holding:
            self.held = body, status, content_type
        else:
            super().send(body, status, content_type)


class HookedVisit(Visit):
    __slots__ = ("_held", "_hooks", "_screened")

    def __init__(self, http: Incoming, call: Call, stall_secs: float, bodies: Bodies, hooks: Hooks) -> None:
        self._held = HeldReply(http, call, stall_secs)
        super().__init__(http, call, self._held, bodies)
        self._hooks = hooks
        self._screened: bytes | None = None

    async def body(self) -> bytes:
        if self._screened is None:
            self._screened = await self._hooks.request(self.call, await super().body())
        return self._screened

    def let_go(self) -> None:
        self._held.holding = False

    async def run(self, route: Route) -> None:
        reply = self._held
        await route.handler(self)
        self.let_go()
        if reply.held:
            body, status, content_type = reply.held
            reply.send(await self._hooks.response(self.call, status, body), status, content_type)
        else:
            self.fail_stream = None  # Its last event has gone.
            await self._hooks.response(self.call, reply.status, b"")
