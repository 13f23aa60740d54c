"""The store's work between requests: vouching for running responses, and removing expired records."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from herder.core.errors import Unavailable
from herder.store.backend import Key
from herder.store.link import Link, Operation

log = logging.getLogger(__name__)

T = TypeVar("T")

LEASE_SECS = 30.0
RETRY_PAUSE_SECS = 0.5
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
        self.retrying = True
        self._held: set[Key] = set()
        self._timers: list[asyncio.Task[None]] = []
        self._writes: set[asyncio.Task[object]] = set()

    def start(self) -> None:
        self._timers.append(asyncio.create_task(_every(self.lease_secs / RENEWALS_PER_LEASE, self._renew)))
        if self._retention_secs:
            interval = min(SWEEP_INTERVAL_SECS, self._retention_secs / 2)
            self._timers.append(asyncio.create_task(_every(interval, self._sweep)))

    async def close(self) -> None:
        self.retrying = False
        for timer in self._timers:
            timer.cancel()
        self.abandon(*self._held)
        while pending := [task for task in (*self._timers, *self._writes) if not task.done()]:
            await asyncio.wait(pending)

    def hold(self, key: Key) -> None:
        self._held.add(key)

    async def write(self, first: Operation[T], again: Operation[T] | None) -> T:
        """Tries `again` for as long as a lease. It must allow for a write that was made but not answered."""
        operation, deadline = first, time.monotonic() + self.lease_secs
        while True:
            try:
                return await self._link.run(operation)
            except Unavailable:
                if again is None or not self.retrying or time.monotonic() >= deadline:
                    raise
                operation = again
                await asyncio.sleep(RETRY_PAUSE_SECS)
                if not self.retrying:
                    raise

    def finish(self, key: Key, first: Operation[bool], again: Operation[bool] | None) -> Awaitable[bool]:
        async def attempt() -> bool:
            try:
                return await self.write(first, again)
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
