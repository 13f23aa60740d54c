"""One response, from its first record to its last event."""

import asyncio
import contextlib
import logging
import time
from functools import partial

from herder.api.responses.body import Order
from herder.api.responses.served_writer import ServedWriter
from herder.api.responses.shapes import Json
from herder.api.responses.writer import ResponseWriter
from herder.core.call import Call
from herder.core.errors import HerderError, internal_error
from herder.core.events import Output, Usage
from herder.pipeline.admission import NO_PLACE
from herder.server.responses.history import History, stored_items
from herder.server.responses.journal import Journal
from herder.server.responses.prompt import truncated
from herder.server.services import Services

log = logging.getLogger(__name__)


class Generation:
    def __init__(self, services: Services, call: Call, order: Order, output: Output | Journal | None) -> None:
        """`output` takes the events, if any are wanted."""
        self.call = call
        self.writer = ResponseWriter(order, output.write if output else None)
        self.stop_reason: HerderError | None = None
        """Set before its task is cancelled, if that is to count as a failure."""
        self.ending = False
        self.final: Json | None = None
        self._services = services
        self._order = order
        self._journal = output if isinstance(output, Journal) else None
        self._history = History(services, call)

    async def start(self) -> None:
        if self._order.store:
            await self._history.start(self._order, self.writer.snapshot())

    def heartbeat(self) -> None:
        if not self.ending:
            self.writer.heartbeat()

    async def run(self) -> None:
        """A stream that has started gets its last event, whatever is raised."""
        writer, call = self.writer, self.call
        try:
            response = writer.completed(await self._generate_when_admitted())
            if conversation := self._order.conversation_id:
                self.ending = True  # Too late to cancel: the conversation would keep a cancelled turn.
                items = stored_items(self._order.items + response["output"])
                await self._services.store.append_items(
                    call, conversation, items, retry=self._order.background
                )
        except asyncio.CancelledError:
            reason = self.stop_reason
            with contextlib.suppress(Exception):
                await self._end(writer.failed(call.usage, reason) if reason else writer.cancelled(call.usage))
            raise
        except Exception as cause:
            if isinstance(cause, HerderError) and cause.param == "messages":
                cause.param = "input"
            with contextlib.suppress(Exception):
                await self._fail(cause)
            raise
        await self._end(response)

    async def _generate_when_admitted(self) -> Usage:
        request = self._order.request
        prompt = request if self._order.generate else 0
        while True:
            try:
                async with self._services.gate.admit(self.call, request.model or "", prompt):
                    if self._order.background:
                        self.writer.leave_queue()
                    return await self._generate()
            except HerderError as error:
                waits = self.writer.status == "queued" and error.code in NO_PLACE
                if not waits or time.monotonic() >= self.call.deadline:
                    raise
                await asyncio.sleep(error.retry_after or 1)

    async def _generate(self) -> Usage:
        order, writer = self._order, self.writer
        if not order.generate:
            return Usage()
        fit = partial(truncated, self._services) if order.truncate else None
        served = ServedWriter(writer, order.listed)
        return await self._services.tools.generate(order.request, self.call, writer, served, fit)

    async def _fail(self, cause: Exception) -> None:
        if self.writer.events.count:
            await self._end(self._failure(cause))
        elif self.call.ran_tools and self._order.store and isinstance(cause, HerderError):
            await self._end(self._failure(cause))
            # The client gets an HTTP error, and has no other way to learn the id.
            cause.message += f" (Tools have run. Their results are in the response {self.writer.id}.)"
        else:
            await self._forget()

    async def _end(self, response: Json) -> None:
        self.ending = True
        background = self._order.background
        try:
            if self._order.store:
                events = self._journal.sealed() if self._journal else ()
                if not await self._history.finish(response, events, retry=background) and background:
                    response = self.writer.cancelled(self.call.usage)  # By way of another gateway.
        except Exception as cause:
            if background:
                log.error(
                    "The end of the response %s could not be stored", self.writer.id, extra=self.call.logged
                )
            if self.writer.events.count:
                self._conclude(self._failure(cause))
            raise
        self._conclude(response)

    def _conclude(self, response: Json) -> None:
        self.final = response
        self.writer.conclude(response)

    async def _forget(self) -> None:
        """The client gets an HTTP error, and so never learns the id."""
        self.ending = True
        if self._order.store:
            self._services.store.abandon_response(self.call, self.writer.id)
            await self._services.store.delete_response(self.call, self.writer.id)

    def _failure(self, cause: Exception) -> Json:
        error = cause if isinstance(cause, HerderError) else internal_error(self.call.id)
        return self.writer.failed(self.call.usage, error)
