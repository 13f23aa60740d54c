"""What this worker has made for others, until it is claimed, aborted or too old."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from herder.core.errors import Unavailable

logger = logging.getLogger(__name__)

MAX_BYTES = 4 * 2**30


@dataclass(frozen=True, kw_only=True)
class Parcel:
    request_id: str
    identity: bytes
    """A digest of the model and its input, which the claimer must match."""
    read: Callable[[int], memoryview]
    """Its bytes from a token on. It copies, so call it off the event loop."""
    release: Callable[[], None] = lambda: None
    nbytes: int = 0
    """What it holds outside the KV cache."""


class Outbox:
    """A parcel has one consumer, who knows its room: a random number."""

    def __init__(self, capacity: int, counters: Counter[str]) -> None:
        self._capacity = capacity
        self._counters = counters
        self._rooms: dict[int, tuple[Parcel, asyncio.TimerHandle]] = {}
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._rooms)

    def put(self, parcel: Parcel, ttl_secs: float) -> int:
        while self._rooms and (len(self) >= self._capacity or self._nbytes + parcel.nbytes > MAX_BYTES):
            self._expire(next(iter(self._rooms)))
        # JSON readers that use doubles keep 53 bits.
        room = secrets.randbits(53)
        self._rooms[room] = parcel, asyncio.get_running_loop().call_later(ttl_secs, self._expire, room)
        self._nbytes += parcel.nbytes
        self._counters["handoffs_offered"] += 1
        return room

    @contextmanager
    def claim(self, room: int) -> Iterator[Parcel]:
        if room not in self._rooms:
            raise Unavailable("The handoff has expired, or was aborted or claimed before")
        parcel = self._take(room, "handoffs_claimed")
        try:
            yield parcel
        finally:
            parcel.release()

    def abort(self, request_ids: Collection[str]) -> None:
        for room in [room for room, (parcel, _) in self._rooms.items() if parcel.request_id in request_ids]:
            self._take(room, "handoffs_aborted").release()

    def close(self) -> None:
        self.abort({parcel.request_id for parcel, _ in self._rooms.values()})

    def _expire(self, room: int) -> None:
        parcel = self._take(room, "handoffs_expired")
        parcel.release()
        logger.warning("The handoff of request %.80r expired unclaimed", parcel.request_id)

    def _take(self, room: int, counter: str) -> Parcel:
        parcel, timer = self._rooms.pop(room)
        timer.cancel()
        self._nbytes -= parcel.nbytes
        self._counters[counter] += 1
        return parcel
