"""Numbers the block pool's events and hands them to subscribers."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from herder.core.cache_events import CacheBatch, CacheCleared, CacheEvent
from herder.core.errors import HerderError, Unavailable
from herder.worker.blocks import BlockPool

MAX_SUBSCRIBERS = 256
MAX_BACKLOG = 4096
SNAPSHOT_BATCH_BLOCKS = 2048


class FellBehind(HerderError):
    """The subscriber missed events, and must subscribe again."""


class Subscription:
    def __init__(self, snapshot: list[CacheBatch]) -> None:
        self._snapshot = snapshot
        self._queue: asyncio.Queue[CacheBatch | HerderError] = asyncio.Queue()

    def take_snapshot(self) -> list[CacheBatch]:
        snapshot, self._snapshot = self._snapshot, []
        return snapshot

    async def next(self) -> CacheBatch:
        item = await self._queue.get()
        if isinstance(item, HerderError):
            raise item
        return item

    def offer(self, batch: CacheBatch) -> bool:
        if self._queue.qsize() < MAX_BACKLOG:
            self._queue.put_nowait(batch)
            return True
        self.end(FellBehind(f"The subscriber fell {MAX_BACKLOG} batches behind"))
        return False

    def end(self, error: HerderError) -> None:
        self._queue.put_nowait(error)


class CacheFeed:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._published = 0
        self._subscriptions: set[Subscription] = set()

    def publish(self) -> None:
        if events := self._pool.take_events():
            batch = CacheBatch(self._published, events)
            self._published += 1
            self._subscriptions = {each for each in self._subscriptions if each.offer(batch)}

    @contextmanager
    def subscribe(self) -> Iterator[Subscription]:
        if len(self._subscriptions) >= MAX_SUBSCRIBERS:
            raise HerderError(f"KV events already have {MAX_SUBSCRIBERS} subscribers", status=429)
        self.publish()
        subscription = Subscription(self._snapshot())
        self._subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.discard(subscription)

    def close(self) -> None:
        while self._subscriptions:
            self._subscriptions.pop().end(Unavailable("The engine has stopped"))

    def _snapshot(self) -> list[CacheBatch]:
        """Its batches are numbered to end where the live ones begin, so there can be no more of them
        than were ever published."""
        if not self._published:
            return []
        events: list[CacheEvent] = [CacheCleared(), *self._pool.snapshot()]
        size = max(SNAPSHOT_BATCH_BLOCKS, -(-len(events) // self._published))
        parts = [events[start : start + size] for start in range(0, len(events), size)]
        first = self._published - len(parts)
        return [CacheBatch(number, part, snapshot=True) for number, part in enumerate(parts, first)]
