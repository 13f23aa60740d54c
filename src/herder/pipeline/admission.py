"""How many requests are served at once, and how many may wait."""

import asyncio
import os
import time
from collections import OrderedDict

from herder.core.errors import HerderError, Unavailable
from herder.core.metrics import Metrics
from herder.settings.gateway import RequestSettings

RETRY_AFTER_SECS = 1


class Admission:
    """`async with` holds a place. Those who wait for one get it in the order in which they came."""

    def __init__(self, settings: RequestSettings, metrics: Metrics) -> None:
        self._settings = settings
        limit = settings.max_concurrent_requests
        self._limit = max(4096, 1024 * (os.cpu_count() or 1)) if limit < 0 else limit or float("inf")
        self._rate = settings.rate_limit_tokens_per_second
        self._burst = self._allowance = max(1.0, limit if limit > 0 else self._rate)
        self._refilled = time.monotonic()
        self._refill_timer: asyncio.TimerHandle | None = None
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self.serving = 0
        self._decisions = metrics.counter("smg_http_rate_limit_total", "Admission decisions.", "result")
        metrics.gauge("smg_admission_inflight", "Requests being served.", read=lambda: [((), self.serving)])
        metrics.gauge("herder_admission_queued", "Requests waiting.", read=lambda: [((), len(self._waiting))])

    async def __aenter__(self) -> None:
        if self._waiting or not self._take():
            try:
                await self._wait()
            except HerderError:
                self._decisions.add(("rejected",))
                raise
        self._decisions.add(("allowed",))

    async def __aexit__(self, *_: object) -> None:
        self._give_back()

    async def _wait(self) -> None:
        if len(self._waiting) >= self._settings.queue_size:
            message = "The gateway is at its limit of requests and its queue is full"
            raise HerderError(message, status=429, code="queue_full", retry_after=RETRY_AFTER_SECS)
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        self._admit_waiting()
        try:
            async with asyncio.timeout(self._settings.queue_timeout_secs):
                await turn
        except BaseException as error:
            self._waiting.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self._give_back()
            if not isinstance(error, TimeoutError):
                raise
            message = f"The request waited {self._settings.queue_timeout_secs:g} s for a place"
            raise Unavailable(message, code="queue_timeout", retry_after=RETRY_AFTER_SECS) from None

    def _take(self) -> bool:
        if self.serving >= self._limit:
            return False
        if self._rate:
            now = time.monotonic()
            self._allowance = min(self._burst, self._allowance + (now - self._refilled) * self._rate)
            self._refilled = now
            if self._allowance < 1:
                return False
            self._allowance -= 1
        self.serving += 1
        return True

    def _give_back(self) -> None:
        self.serving -= 1
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting:
            turn = next(iter(self._waiting))
            if not turn.cancelled():
                if not self._take():
                    break
                turn.set_result(None)
            del self._waiting[turn]
        if self._waiting and self.serving < self._limit and self._refill_timer is None:
            delay = (1 - self._allowance) / self._rate
            self._refill_timer = asyncio.get_running_loop().call_later(delay, self._refilled_one)

    def _refilled_one(self) -> None:
        self._refill_timer = None
        self._admit_waiting()
