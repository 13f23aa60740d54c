"""What every request that reaches a worker passes through: the drain, its deadline and admission."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from herder.core.call import Call
from herder.core.errors import HerderError, Unavailable
from herder.core.metrics import Metrics
from herder.peers.limits import Limits
from herder.pipeline.admission import Admission
from herder.settings.gateway import RequestSettings


class Gate:
    def __init__(self, settings: RequestSettings, metrics: Metrics, limits: Limits) -> None:
        self._timeout = settings.request_timeout_secs
        self._admission = Admission(settings, metrics, limits)
        self._deadlines: set[asyncio.Timeout] = set()
        self._closed = False
        self.draining = False

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("The gateway is shutting down", code="draining", retry_after=1)

    def expire_all(self) -> None:
        """Ends the open requests now, each with its API's own error."""
        self._closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    @asynccontextmanager
    async def admit(self, call: Call, model: str = "", size: int = 0) -> AsyncIterator[None]:
        self.refuse_if_draining()
        deadline = asyncio.timeout(call.deadline - time.monotonic())
        self._deadlines.add(deadline)
        try:
            async with deadline, self._admission:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            if self._closed:
                self.refuse_if_draining()
            message = f"The request was not finished within {self._timeout:g} s (--request-timeout-secs)"
            raise HerderError(message, status=504, code="request_timeout") from None
        finally:
            self._deadlines.remove(deadline)
