"""The store's work between requests: vouching for running responses, and removing expired records."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from herder.core.errors import Unavailable
from herder.store.backend import Key
from herder.store.link import Link, Operation

log = logging.getLogger(__name__)

LEASE_SECS = 30.0
RENEWALS_PER_LEASE = 4
SWEEP_INTERVAL_SECS = 60.0
SWEEP_BATCH = 200
SWEEP_PAUSE_SECS = 0.02


class Upkeep:
    """A response runs only while its gateway renews its lease, so no gateway has to judge another's."""

    def __init__(self, link: Link, lease_secs: float, retention_secs: float) -> None:
        self._link = link
        self.lease_secs = lease_secs
        self._retention_secs = retention_secs
        self._held: set[Key] = set()
        self._timers: list[asyncio.Task[None]] = []
        self._writes: set[asyncio.Task[object]] = set()

    def start(self) -> None:
        self._timers.append(asyncio.create_task(_every(self.lease_secs / RENEWALS_PER_LEASE, self._renew)))
        if self._retention_secs:
            interval = min(SWEEP_INTERVAL_SECS, self._retention_secs / 2)
            self._timers.append(asyncio.create_task(_every(interval, self._sweep)))

    async def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self.abandon(*self._held)
        while pending := [task for task in (*self._timers, *self._writes) if not task.done()]:
            await asyncio.wait(pending)

    def hold(self, key: Key) -> None:
        self._held.add(key)

    def finish(self, key: Key, write: Operation[bool]) -> Awaitable[bool]:
        async def attempt() -> bool:
            try:
                return await self._link.run(write)
            except Exception:
                self._end_leases([key])
                raise

        self._held.discard(key)
        task = asyncio.create_task(attempt())
        self._watch(task)
        return asyncio.shield(task)

    def abandon(self, *keys: Key) -> None:
        if held := [key for key in keys if key in self._held]:
            self._held.difference_update(held)
            self._end_leases(held)

    def _end_leases(self, keys: list[Key]) -> None:
        """If this fails too, the leases run out by themselves."""
        self._watch(asyncio.create_task(self._link.run(lambda db: db.renew(keys, -self.lease_secs))))

    def _watch(self, task: asyncio.Task[object]) -> None:
        self._writes.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._writes.discard(task)
        if not task.cancelled():
            task.exception()  # The link has logged the outage.

    async def _renew(self) -> None:
        if keys := list(self._held):
            await self._link.run(lambda db: db.renew(keys, self.lease_secs))

    async def _sweep(self) -> None:
        while await self._link.run(lambda db: db.sweep(self._retention_secs, SWEEP_BATCH)):  # noqa: ASYNC110
            await asyncio.sleep(SWEEP_PAUSE_SECS)


async def _every(interval_secs: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(interval_secs)
        try:
            with contextlib.suppress(Unavailable):
                await chore()
        except Exception:
            log.exception("The upkeep of stored history failed")
