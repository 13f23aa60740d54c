"""The bound on the preprocessed media that a gateway's requests hold at one time."""

import asyncio
import contextlib
import sys

from herder.core.errors import HerderError, InvalidRequest
from herder.core.metrics import Metrics
from herder.peers.ledger import Slot
from herder.peers.peers import Peers

FLAG = "--multimodal-max-inflight-bytes"
WAIT_SECS = 2.0
ASK_AGAIN_SECS = 0.02
"""Another process does not say when it frees some."""
RETRY_AFTER_SECS = 1


class MediaBudget:
    """First come, first served in each process, so that its small requests cannot starve a large one."""

    def __init__(self, max_bytes: int | None, peers: Peers, metrics: Metrics) -> None:
        self._max_bytes = max_bytes or sys.maxsize
        self._limits = peers.limits
        # It guards one machine's memory, so processes share it and replicas do not.
        self._name = f"media of {peers.kinship.name}"
        self._shared = bool(max_bytes and peers.hub)
        self.held = 0
        self._line = asyncio.Lock()
        self._bytes_in_line = 0
        self._freed = asyncio.Event()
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
        # A request that waits holds its media too, so the line may weigh one budget more.
        if self._bytes_in_line + nbytes > self._max_bytes:
            raise self._no_room()
        self._bytes_in_line += nbytes
        try:
            async with asyncio.timeout(WAIT_SECS), self._line:
                while await self._limits.take(self._share(nbytes)):
                    self._freed.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(ASK_AGAIN_SECS):
                            await self._freed.wait()
        except TimeoutError:
            raise self._no_room() from None
        finally:
            self._bytes_in_line -= nbytes
        self.held += nbytes

    def release(self, nbytes: int) -> None:
        self.held -= nbytes
        self._limits.release(self._share(nbytes))
        self._freed.set()

    def _share(self, nbytes: int) -> Slot:
        return Slot(self._name, self._max_bytes, self._shared, nbytes)

    def _no_room(self) -> HerderError:
        self._refusals.add(("no_room",))
        message = f"The gateway holds as much media as it may ({FLAG}); try again shortly."
        return HerderError(
            message, status=429, code="multimodal_inflight_budget", retry_after=RETRY_AFTER_SECS
        )
