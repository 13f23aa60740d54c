"""The engines that need one pass for an input, in which inputs that arrive together share a step."""

import asyncio
import time
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Generic, TypeVar

from herder.core.capabilities import Load
from herder.core.errors import HerderError
from herder.core.prompt import TokenIds
from herder.worker.media import Piece
from herder.worker.stepper import Place, Stepper

if TYPE_CHECKING:
    from torch import Tensor  # noqa: F401

In = TypeVar("In", bound=Sized)
Out = TypeVar("Out")
Vector = list[float]


class Batcher(Stepper, Generic[In, Out]):
    """First come, first served. A batch with room left waits until its oldest input is `flush_secs` old."""

    def __init__(
        self,
        compute: Callable[[list[In]], Sequence[Out | HerderError]],
        max_inputs: int,
        max_tokens: int,
        capacity: int,
        flush_secs: float = 0,
    ) -> None:
        super().__init__(capacity)
        self.compute = compute
        self._max_inputs = max_inputs
        self._max_tokens = max_tokens
        self._flush_secs = flush_secs
        self._open: dict[asyncio.Future[Out | HerderError], tuple[In, float]] = {}
        self._running: list[asyncio.Future[Out | HerderError]] = []

    async def submit(self, place: Place, inputs: Sequence[In]) -> list[Out]:
        self.check_open()
        loop, due = asyncio.get_running_loop(), time.monotonic() + self._flush_secs
        results: list[asyncio.Future[Out | HerderError]] = [loop.create_future() for _ in inputs]
        self._open |= {result: (each, due) for result, each in zip(results, inputs, strict=True)}
        place.on_abort = lambda: self._fail(results, HerderError("The request was aborted", status=409))
        if place.aborted:
            place.on_abort()
        self._wake.set()
        outputs = []
        try:
            for result in results:
                if isinstance(output := await result, HerderError):
                    raise output
                outputs.append(output)
        finally:
            for result in results:
                self._open.pop(result, None)
        return outputs

    def load(self) -> Load:
        waiting = [len(each) for result, (each, _) in self._open.items() if result not in self._running]
        return Load(
            num_running_reqs=len(self._open) - len(waiting),
            num_waiting_reqs=len(waiting),
            num_total_reqs=len(self._open),
            num_waiting_uncached_tokens=sum(waiting),
            max_running_requests=self._max_inputs,
        )

    async def _step(self) -> bool:
        self._running = []
        batch, full = self._gather()
        if not batch:
            return False
        _, due = self._open[batch[0]]
        if not full and (left := due - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._wake.wait()
            return True
        self._running = batch
        self.counters["batches"] += 1
        outputs = await self._compute(self.compute, [self._open[result][0] for result in batch])
        for result, output in zip(batch, outputs, strict=True):
            self._settle(result, output)
        return True

    def _gather(self) -> tuple[list[asyncio.Future[Out | HerderError]], bool]:
        """The next batch, counted as if padded to its longest input, and whether it is full."""
        batch: list[asyncio.Future[Out | HerderError]] = []
        width = 0
        for result, (each, _) in islice(self._open.items(), self._max_inputs):
            width = max(width, len(each))
            if batch and width * (len(batch) + 1) > self._max_tokens:
                break
            batch.append(result)
        return batch, len(batch) == self._max_inputs or width * (len(batch) + 1) > self._max_tokens

    def _settle(self, result: asyncio.Future[Out | HerderError], output: Out | HerderError) -> None:
        self._open.pop(result, None)
        if not result.done():
            result.set_result(output)

    def _fail(self, results: list[asyncio.Future[Out | HerderError]], error: HerderError) -> None:
        for result in results:
            self._settle(result, error)

    def _fail_all(self, error: HerderError) -> None:
        self._fail(list(self._open), error)


class EmbeddingEngine(Batcher[TokenIds, Vector]):
    """Serves an embedding model."""


class EncodingEngine(Batcher[Piece, "Tensor"]):
    """Runs a vision model's encoder for prefill workers."""
