"""How many requests are served at once, and how many may wait."""

import asyncio
import os

from herder.core.errors import HerderError, Unavailable
from herder.core.metrics import Metrics
from herder.peers.ledger import Need, Slot, Tokens
from herder.peers.limits import Limits
from herder.settings.gateway import RequestSettings

RETRY_AFTER_SECS = 1


class Admission:
    """`async with` holds a place. Those who wait for one get it in the order in which they came."""

    def __init__(self, settings: RequestSettings, metrics: Metrics, limits: Limits) -> None:
        self._settings = settings
        limit, rate = settings.max_concurrent_requests, settings.rate_limit_tokens_per_second
        self._needs: list[Need] = []
        if limit > 0:
            self._needs.append(Slot("requests", limit))
        elif limit < 0:
            self._needs.append(Slot("requests", max(4096, 1024 * (os.cpu_count() or 1)), shared=False))
        if rate:
            self._needs.append(Tokens("request rate", rate, burst=max(1.0, limit if limit > 0 else rate)))
        self._limits = limits
        self._queue_place = Slot("queue", settings.queue_size, shared=limit > 0 or rate > 0)
        self._head_of_queue = asyncio.Lock()
        self._waiting = 0
        self.serving = 0
        self._decisions = metrics.counter("smg_http_rate_limit_total", "Admission decisions.", "result")
        metrics.gauge("smg_admission_inflight", "Requests being served.", read=lambda: [((), self.serving)])
        metrics.gauge("herder_admission_queued", "Requests waiting.", read=lambda: [((), self._waiting)])

    async def __aenter__(self) -> None:
        if self._waiting or await self._limits.take(*self._needs):
            try:
                await self._wait()
            except HerderError:
                self._decisions.add(("rejected",))
                raise
        self.serving += 1
        self._decisions.add(("allowed",))

    async def __aexit__(self, *_: object) -> None:
        self.serving -= 1
        self._limits.release(*self._needs)

    async def _wait(self) -> None:
        if await self._limits.take(self._queue_place):
            message = "The gateway is at its limit of requests and its queue is full"
            raise HerderError(message, status=429, code="queue_full", retry_after=RETRY_AFTER_SECS)
        self._waiting += 1
        try:
            async with asyncio.timeout(self._settings.queue_timeout_secs), self._head_of_queue:
                await self._limits.acquire(*self._needs)
        except TimeoutError:
            message = f"The request waited {self._settings.queue_timeout_secs:g} s for a place"
            raise Unavailable(message, code="queue_timeout", retry_after=RETRY_AFTER_SECS) from None
        finally:
            self._waiting -= 1
            self._limits.release(self._queue_place)
