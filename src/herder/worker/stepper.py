"""The loop that both kinds of engine run.

Queues and blocks belong to the event loop, so they need no locks, and loads, aborts and health checks never
wait for a step. The step itself runs on the model's one thread.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from herder.core.capabilities import Load
from herder.core.errors import HerderError, InvalidRequest, Unavailable

logger = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

MAX_MEDIA_BYTES = 4 * 2**30
"""Of all open requests. Each keeps its pixels to the end, since a preemption may need them again."""


@dataclass(eq=False)
class Place:
    """A request's claim on the engine, from before it is parsed until its last reply is sent."""

    request_id: str
    sequences: int
    media_bytes: int = 0
    aborted: bool = False
    on_abort: Callable[[], None] = lambda: None


class Stepper(ABC):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.places: set[Place] = set()
        self.refusal: str | None = None
        """Why no new request is taken; None while the engine is healthy."""
        self.crashed = False
        self.counters: Counter[str] = Counter()
        self.closed = asyncio.Event()
        self.idle = asyncio.Event()
        self.idle.set()
        self.idle_work: Callable[[], Callable[[], None] | None] = lambda: None
        """Asked when there is nothing to step. What it gives runs on the model's thread."""
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "herder-model")

    async def run(self) -> None:
        """Steps until it is cancelled or a step raises. Either way, every open request fails."""
        try:
            while True:
                self._wake.clear()
                if await self._step():
                    continue
                if work := self.idle_work():
                    await asyncio.get_running_loop().run_in_executor(self._thread, work)
                else:
                    await self._wake.wait()
        except Exception as error:
            logger.exception("A step failed")
            self.crashed = True
            self.close(f"The engine stopped after an internal error ({type(error).__name__})")
        finally:
            self.close()
            self._thread.shutdown(wait=False)
            self._fail_all(Unavailable(str(self.refusal)))

    def wake(self) -> None:
        self._wake.set()

    def close(self, reason: str = "The engine is shutting down") -> None:
        self.refusal = self.refusal or reason
        self.closed.set()

    @contextmanager
    def reserve(self, request_id: str, sequences: int) -> Iterator[Place]:
        self.check_open()
        if sequences > self.capacity:
            raise InvalidRequest(f"n is {sequences}, and this worker takes at most {self.capacity}")
        if sum(place.sequences for place in self.places) + sequences > self.capacity:
            raise HerderError(f"The engine's queue is full ({self.capacity} sequences)", status=429)
        self.places.add(place := Place(request_id, sequences))
        self.idle.clear()
        try:
            yield place
        finally:
            self.places.remove(place)
            if not self.places:
                self.idle.set()

    def hold_media(self, place: Place, size: int) -> None:
        if size > MAX_MEDIA_BYTES:
            raise InvalidRequest(
                f"The request has {size} bytes of tensors, and the limit is {MAX_MEDIA_BYTES}"
            )
        if sum(other.media_bytes for other in self.places) + size > MAX_MEDIA_BYTES:
            raise HerderError(f"The engine's queue is full ({MAX_MEDIA_BYTES} bytes of tensors)", status=429)
        place.media_bytes = size

    def abort(self, request_ids: set[str]) -> None:
        for place in self.places:
            if place.request_id in request_ids:
                place.aborted = True
                place.on_abort()

    def check_open(self) -> None:
        if self.refusal:
            raise Unavailable(self.refusal)

    async def _compute(self, work: Callable[[T], R], batch: T) -> R:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, batch)

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    async def _step(self) -> bool:
        """Returns False, without having waited, if there was nothing to do."""

    @abstractmethod
    def _fail_all(self, error: HerderError) -> None: ...
