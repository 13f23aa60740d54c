"""The embedding engine: inputs that arrive during one step share the next."""

import asyncio
from collections.abc import Callable
from itertools import islice

from herder.core.capabilities import Load
from herder.core.errors import HerderError
from herder.core.prompt import TokenIds
from herder.worker.stepper import Place, Stepper

Vector = list[float]


class EmbeddingEngine(Stepper):
    def __init__(
        self,
        compute: Callable[[list[TokenIds]], list[Vector]],
        max_sequences: int,
        max_tokens: int,
        capacity: int,
    ) -> None:
        super().__init__(capacity)
        self.compute = compute
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._open: dict[asyncio.Future[Vector], TokenIds] = {}
        self._running: list[asyncio.Future[Vector]] = []

    async def embed(self, place: Place, ids: TokenIds) -> Vector:
        self.check_open()
        result: asyncio.Future[Vector] = asyncio.get_running_loop().create_future()
        self._open[result] = ids
        place.on_abort = lambda: self._settle(result, HerderError("The request was aborted", status=409))
        self._wake.set()
        try:
            return await result
        finally:
            self._open.pop(result, None)

    def load(self) -> Load:
        waiting = [len(ids) for result, ids in self._open.items() if result not in self._running]
        return Load(
            num_running_reqs=len(self._open) - len(waiting),
            num_waiting_reqs=len(waiting),
            num_total_reqs=len(self._open),
            num_waiting_uncached_tokens=sum(waiting),
            max_running_requests=self._max_sequences,
        )

    async def _step(self) -> bool:
        batch: list[TokenIds] = []
        self._running, width = [], 0
        for result, ids in islice(self._open.items(), self._max_sequences):
            width = max(width, len(ids))
            if batch and width * (len(batch) + 1) > self._max_tokens:
                break
            self._running.append(result)
            batch.append(ids)
        if not batch:
            return False
        for result, vector in zip(self._running, await self._compute(self.compute, batch), strict=True):
            self._settle(result, vector)
        return True

    def _settle(self, result: asyncio.Future[Vector], outcome: Vector | HerderError) -> None:
        self._open.pop(result, None)
        if result.done():
            return
        if isinstance(outcome, HerderError):
            result.set_exception(outcome)
        else:
            result.set_result(outcome)

    def _fail_all(self, error: HerderError) -> None:
        for result in list(self._open):
            self._settle(result, error)
