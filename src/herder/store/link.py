"""The way to a backend: opened when first needed, every call bounded in time, outages worded once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from herder.core.errors import NotFound, SetupError, Unavailable
from herder.store.backend import Backend

log = logging.getLogger(__name__)

T = TypeVar("T")
Operation = Callable[[Backend], Awaitable[T]]

START_WAIT_SECS = 0.5
LONGEST_OPENING_SECS = 120.0


class Link:
    def __init__(self, backend: Backend | None, timeout_secs: float) -> None:
        self._backend = backend
        self.timeout_secs = timeout_secs
        self._opening: asyncio.Task[Exception | None] | None = None
        self._open = False
        self._causes: set[str] = set()
        """Those of the present outage, each logged once."""

    async def start(self) -> None:
        """Waits briefly for the database, so that one which can never be used stops the start."""
        assert self._backend is not None
        opening = self._begin_opening(self._backend)
        await asyncio.wait([opening], timeout=START_WAIT_SECS)
        if opening.done() and isinstance(error := opening.result(), SetupError):
            raise error
        opening.add_done_callback(self._report_opening)

    async def run(self, operation: Operation[T]) -> T:
        if (backend := self._backend) is None:
            message = "This gateway stores no responses or conversations (--history-backend none)"
            raise NotFound(message, code="storage_disabled")
        try:
            async with asyncio.timeout(self.timeout_secs):
                if not self._open and (failure := await asyncio.shield(self._begin_opening(backend))):
                    raise failure
                result = await operation(backend)
        except Exception as error:
            self._note_outage(backend, error)
            message = "Stored history is unavailable; try again, or send a request that stores nothing"
            raise Unavailable(message, code="storage_unavailable", retry_after=1) from None
        if self._causes:
            self._causes.clear()
            log.info("Stored history is available again")
        return result

    async def close(self) -> None:
        if self._backend is None or self._opening is None:
            return
        self._opening.cancel()
        await asyncio.wait([self._opening], timeout=self.timeout_secs)
        try:
            async with asyncio.timeout(self.timeout_secs):
                await self._backend.close()
        except Exception as error:
            self._note_outage(self._backend, error)

    def _begin_opening(self, backend: Backend) -> asyncio.Task[Exception | None]:
        """Callers share one attempt, which outlives their deadlines, as a long migration must."""

        async def attempt() -> Exception | None:
            try:
                async with asyncio.timeout(LONGEST_OPENING_SECS):
                    await backend.open()
            except Exception as error:
                return error
            self._open = True
            return None

        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(attempt())
        return self._opening

    def _report_opening(self, opening: asyncio.Task[Exception | None]) -> None:
        if self._backend is not None and not opening.cancelled() and (error := opening.result()):
            self._note_outage(self._backend, error)

    def _note_outage(self, backend: Backend, error: Exception) -> None:
        """Raises the error again unless it is an outage."""
        if isinstance(error, TimeoutError):
            cause: str | None = f"no answer within {self.timeout_secs:g} s"
        else:
            cause = str(error) if isinstance(error, SetupError) else backend.outage(error)
        if cause is None:
            raise error
        if cause not in self._causes:
            self._causes.add(cause)
            log.warning("Stored history is unavailable (%s); requests that store nothing are served", cause)
