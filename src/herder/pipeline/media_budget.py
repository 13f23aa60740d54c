"""The bound on the preprocessed media that requests hold at one time."""

import asyncio
import math

from herder.core.errors import HerderError, InvalidRequest
from herder.core.metrics import Metrics

FLAG = "--multimodal-max-inflight-bytes"
WAIT_SECS = 2.0
RETRY_AFTER_SECS = 1


class MediaBudget:
    """First come, first served, so that small requests cannot starve a large one."""

    def __init__(self, max_bytes: int | None, metrics: Metrics) -> None:
        self._max_bytes = max_bytes or math.inf
        self.held = 0
        self._waiting: dict[asyncio.Future[None], int] = {}
        self._refusals = metrics.counter(
            "herder_media_refusals_total", "Requests whose media was `too_large` or found `no_room`.", "cause"
        )
        metrics.gauge(
            "herder_media_inflight_bytes",
            "Preprocessed media of the requests in flight.",
            read=lambda: [((), self.held)],
        )

    def check(self, nbytes: int) -> None:
        """Refuses what no wait could make room for."""
        if nbytes > self._max_bytes:
            self._refusals.add(("too_large",))
            message = f"The request's preprocessed media takes over {self._max_bytes:,} bytes ({FLAG})."
            raise InvalidRequest(message, status=413, code="multimodal_payload_too_large", param="messages")

    async def take(self, nbytes: int) -> None:
        """If it returns, the caller must `release` as much."""
        self.check(nbytes)
        if not self._waiting and self.held + nbytes <= self._max_bytes:
            self.held += nbytes
            return
        # A request that waits holds its media too, so the queue may weigh one budget more.
        if sum(self._waiting.values()) + nbytes > self._max_bytes:
            raise self._no_room()
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = nbytes
        try:
            await asyncio.wait([turn], timeout=WAIT_SECS)
            if not turn.done():
                raise self._no_room()
        except BaseException:
            # Its turn may have come in the same pass of the loop as its cancellation.
            self._waiting.pop(turn, None)
            self.release(nbytes if turn.done() else 0)
            raise

    def release(self, nbytes: int) -> None:
        self.held -= nbytes
        while self._waiting:
            turn, wanted = next(iter(self._waiting.items()))
            if self.held + wanted > self._max_bytes:
                return
            self.held += self._waiting.pop(turn)
            turn.set_result(None)

    def _no_room(self) -> HerderError:
        self._refusals.add(("no_room",))
        message = f"The gateway holds as much media as it may ({FLAG}); try again shortly."
        return HerderError(
            message, status=429, code="multimodal_inflight_budget", retry_after=RETRY_AFTER_SECS
        )
