"""The legs of one split attempt, and the account that is kept of them. Both lanes run theirs through this."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import TypeVar

from herder.core.errors import WorkerError
from herder.core.events import Usage
from herder.core.handoff import Receipt
from herder.engines.handoffs import Handoff, Source, handoff_from
from herder.fleet.lease import Lease
from herder.pipeline.run import Run
from herder.pipeline.split.metrics import HandoffMetrics
from herder.routing.plan import Plan

log = logging.getLogger(__name__)

P = TypeVar("P")
D = TypeVar("D")

REPORT_SECS = 2.0
"""How long decode's first output waits for prefill's report, which is sent at about the same time."""
STORE_CHUNK = 256
USUAL_BLOCK = 128


class Legs:
    def __init__(self, run: Run, plan: Plan, metrics: HandoffMetrics) -> None:
        assert plan.prefill is not None
        self.run = run
        self.encode, self.prefill, self.decode = plan.encode, plan.prefill, plan.decode
        self.awaited = plan.decode
        """The leg that is to blame if the request's time runs out."""
        self._metrics = metrics
        self._failures: dict[WorkerError, Lease] = {}
        self._members = {lease: run.pool.members[lease.worker] for lease in plan.leases}
        self._pair = ("pd", run.pool.model, plan.prefill.worker.info.runtime)

    def engine(self, lease: Lease) -> object:
        return self._members[lease].engine

    def culprit(self, error: WorkerError) -> Lease:
        return self._failures.get(error, self.decode)

    @contextmanager
    def on(self, lease: Lease) -> Iterator[None]:
        """A failure in this scope is that leg's. Any other is decode's."""
        self.awaited = lease
        try:
            yield
        except WorkerError as error:
            self._failures.setdefault(error, lease)
            raise
        lease.worker.outputs += 1
        self.awaited = self.decode

    def transfer(self) -> "Transfer":
        worker = self.prefill.worker
        support = worker.info.capabilities.handoff
        assert support is not None
        source = Source(
            host=worker.address.host,
            support=support,
            facts=worker.kv,
            rank=worker.address.rank,
            ranks=worker.info.ranks,
        )
        return Transfer(self, handoff_from(source), self._metrics, self._pair)

    def prefilled(self, usage: Usage | None) -> None:
        """Prefill's work is over, so it and the encoders are free for others while decode goes on."""
        self.prefill.usage = usage or Usage()
        self.prefill.prefilled(usage.cached_tokens if usage else None)
        for lease in (*self.encode, self.prefill):
            self._members[lease].succeeded()
            lease.release()

    def prefill_is_late(self, needed: bool) -> None:
        """Decode has begun, and prefill has not reported."""
        if needed:
            with self.on(self.prefill):
                raise WorkerError("The worker gave no prompt logprobs in time", status=504)
        self.prefill.release()


class Transfer:
    """One prompt's KV cache, on its way from prefill to decode."""

    def __init__(self, legs: Legs, handoff: Handoff, metrics: HandoffMetrics, pair: tuple[str, ...]) -> None:
        self.handoff = handoff
        self._legs = legs
        self._metrics = metrics
        self._pair = pair
        self._started = time.monotonic()
        self._prefilled: float | None = None
        self._lacks: str | None = None
        metrics.modes.add((handoff.mode,))

    def prefilled(self, receipt: Receipt) -> None:
        self._prefilled = time.monotonic()
        self._lacks = self.handoff.lacks(receipt)
        self._metrics.prefill.observe(self._pair, self._prefilled - self._started)

    def decoding(self) -> None:
        """Decode's first output has come."""
        now = time.monotonic()
        self._metrics.first_token.observe(self._pair, now - self._started)
        self._metrics.transfer.observe(self._pair, now - (self._prefilled or now))

    def judge(self, prompt_tokens: int, not_computed: int | None) -> None:
        """`not_computed` is what decode reports as cached, which includes the blocks that it was sent."""
        legs, cause = self._legs, self._lacks
        if cause is None and not_computed is not None and not self.handoff.parallel:
            block = legs.decode.worker.info.block_size or USUAL_BLOCK
            if prompt_tokens - not_computed > (STORE_CHUNK if self.handoff.mode == "store" else block):
                cause = f"decode computed {prompt_tokens - not_computed} of {prompt_tokens} prompt tokens"
        self._metrics.outcomes.add((legs.run.pool.model, "empty" if cause else "moved"))
        if cause:
            self._metrics.transfer_failures.add(())
            route = f"{legs.prefill.worker.name} to {legs.decode.worker.name}"
            log.warning(
                "Request %s moved no KV from %s: %s",
                legs.run.call.id,
                route,
                cause,
                extra=legs.run.call.logged,
            )

    async def side_by_side(
        self,
        prefill: Coroutine[None, None, P],
        decode: Coroutine[None, None, D],
        decoding: asyncio.Future[None],
        release: Callable[[P | None], bool],
    ) -> D | None:
        """Runs both legs at once; the first to fail cancels the other.

        Decode holds its output back, and sets `decoding` at the first. `release` is then given prefill's
        result, or None if that is late, and lets the output go. If it returns False, decode is aborted.
        """
        first, second = asyncio.create_task(prefill), asyncio.create_task(decode)
        try:
            await asyncio.wait((first, second, decoding), return_when=asyncio.FIRST_COMPLETED)
            if decoding.done() and not first.done():
                await asyncio.wait((first,), timeout=REPORT_SECS)
            return await second if release(first.result() if first.done() else None) else None
        except WorkerError:
            if not decoding.done():
                self._metrics.bootstrap_failures.add(())
            raise
        finally:
            first.cancel()
            second.cancel()
            await asyncio.gather(first, second, return_exceptions=True)
