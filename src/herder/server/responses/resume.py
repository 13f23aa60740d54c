"""Streams a background response to a client, from any of its events on."""

import asyncio

from herder.api.responses.events import event, state_event
from herder.api.responses.shapes import Json
from herder.core.errors import HerderError
from herder.server.responses.background import BackgroundRun
from herder.server.responses.elsewhere import Elsewhere
from herder.server.responses.history import History, is_running
from herder.server.responses.journal import unpack
from herder.server.services import Services
from herder.server.visit import Visit
from herder.store.records import State

POLL_SECS = 0.5
LAST_EVENTS = tuple(b"event: response.%b\n" % end for end in (b"completed", b"incomplete", b"failed"))
HEARTBEAT_ROOM = 2**20
"""A journal of this size takes no more heartbeats, each of which holds the whole response."""


class _Ready(asyncio.Event):
    """Set while the client keeps up. A flow that held the follower itself would be a reference cycle."""

    def pause(self) -> None:
        self.clear()

    def resume(self) -> None:
        self.set()


class Follower:
    """A slow client holds up only its own reading, never the generation."""

    def __init__(self, services: Services, visit: Visit, first: int) -> None:
        self._services = services
        self._visit = visit
        self._next = first
        self._ready = _Ready()
        self._ready.set()
        visit.call.flow.attach(self._ready)

    async def follow(self, run: BackgroundRun) -> None:
        reply, generation = self._visit.reply, run.generation

        def heartbeat() -> None:
            if run.journal.packed_bytes < HEARTBEAT_ROOM and self._next <= generation.writer.events.count:
                generation.heartbeat()
            elif not generation.ending:
                self._repeat(generation.writer.snapshot())

        reply.write(b"")
        reply.keep_open(self._services.settings.sse_keepalive_secs, heartbeat)
        while events := await run.journal.read(self._next):
            await self._send(events)

    async def replay(self, response: Json, elsewhere: Elsewhere) -> None:
        """Of a response that has ended, or that runs elsewhere. What no peer gives comes from the store."""
        services, call = self._services, self._visit.call
        if is_running(response):
            if (ended := await self._wait_for_end(response, elsewhere)) is None:
                return
            response = ended
        blocks = await services.store.get_events(call, response["id"])
        self._visit.reply.write(b"")
        count = 0
        for block in blocks:
            events = unpack(block)
            skipped, count = self._next - count, count + len(events)
            await self._send(events[skipped:])
            await asyncio.sleep(0)
        if not blocks:
            # They were lost with their gateway, so the last event follows whatever the client has seen.
            await self._announce(response)
            count = self._next
        if self._next == count:
            await self._send([state_event(response, count)])

    async def _wait_for_end(self, running: Json, elsewhere: Elsewhere) -> Json | None:
        """None if the last event has been sent."""
        reply, call, response = self._visit.reply, self._visit.call, running

        def fail(error: HerderError) -> None:
            failure = {"type": "server_error", "code": error.code, "message": error.message, "param": None}
            reply.write(event("error", self._next, {"error": failure}))

        def heartbeat() -> None:
            if is_running(response):
                self._repeat(running)

        self._visit.fail_stream = fail
        reply.write(b"")
        reply.keep_open(self._services.settings.sse_keepalive_secs, heartbeat)
        if found := await elsewhere.find(call, running["id"]):
            while (events := await elsewhere.events(found[0], call, running["id"], self._next)) is not None:
                if events:
                    await self._send(events)
                    if events[-1].startswith(LAST_EVENTS):
                        return None
        await self._announce(running)
        while is_running(response):
            if await self._services.store.get_state(call, running["id"]) is State.RUNNING:
                await asyncio.sleep(POLL_SECS)
            else:
                response = await History(self._services, call).response(running["id"])
        return response

    def _repeat(self, running: Json) -> None:
        """A heartbeat outside the journal. It repeats the last number, since the next is another event's."""
        self._visit.reply.write(state_event(running, self._next - 1))

    async def _announce(self, response: Json) -> None:
        fresh: Json = response | {"status": "queued", "error": None, "output": []}
        await self._send([] if self._next else [event("response.created", 0, {"response": fresh})])

    async def _send(self, events: list[bytes]) -> None:
        self._next += len(events)
        self._visit.reply.write(b"".join(events))
        await self._ready.wait()
