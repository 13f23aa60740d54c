"""What every request that reaches a worker passes through: the drain, its deadline and the limits."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from herder.core.call import Call
from herder.core.errors import HerderError, Unavailable
from herder.core.events import Usage
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.peers.ledger import Tokens
from herder.peers.limits import Limits
from herder.pipeline.admission import Admission
from herder.pipeline.tenants.quotas import Quotas
from herder.pipeline.tenants.usage import UsageRecords
from herder.settings.gateway import GatewaySettings

BYTES_PER_TOKEN = 4


class Gate:
    def __init__(
        self, settings: GatewaySettings, metrics: Metrics, limits: Limits, reloader: Reloader
    ) -> None:
        self._timeout = settings.request_timeout_secs
        self._admission = Admission(settings, metrics, limits)
        self._quotas = (
            Quotas(settings, limits, reloader, metrics) if settings.tenant_rate_limit_enabled else None
        )
        self._usage = UsageRecords(metrics, settings.usage_log)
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
    async def admit(self, call: Call, model: str | None = None, size: int = 0) -> AsyncIterator[None]:
        """`size` is the prompt's, in bytes of text."""
        self.refuse_if_draining()
        deadline = asyncio.timeout(call.deadline - time.monotonic())
        self._deadlines.add(deadline)
        before, call.usage = call.usage, Usage()
        estimate = size // BYTES_PER_TOKEN
        reserved: list[Tokens] = []
        try:
            async with deadline:
                if self._quotas:
                    reserved = await self._quotas.reserve(call.account, model or "", estimate)
                lane = await self._admission.enter(call)
                try:
                    yield
                finally:
                    self._admission.leave(lane, call.account)
                    if call.usage.completion_tokens and not call.usage.prompt_tokens:
                        call.usage.prompt_tokens = estimate  # A relayed stream need not say.
                    self._usage.record(call, model or "", call.usage)
        except TimeoutError:
            if not deadline.expired():
                raise
            if self._closed:
                self.refuse_if_draining()
            message = f"The request was not finished within {self._timeout:g} s (--request-timeout-secs)"
            raise HerderError(message, status=504, code="request_timeout") from None
        finally:
            self._deadlines.remove(deadline)
            if reserved and self._quotas:
                self._quotas.settle(reserved, call.usage.prompt_tokens + call.usage.completion_tokens)
            call.usage.add(before)

    async def close(self) -> None:
        await self._admission.close()
