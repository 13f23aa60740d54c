"""Checks one worker: on a timer, when it goes silent under load, and when a connection to it fails."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from herder.core.errors import WorkerError
from herder.engines.base import Engine
from herder.fleet.breaker import BreakerState
from herder.fleet.member import Member
from herder.fleet.metrics import FleetCounters
from herder.fleet.observer import FleetObserver
from herder.fleet.worker import Status
from herder.settings.gateway import HealthSettings

T = TypeVar("T")

RECHECK_SECS = 0.2
"""Between the checks that decide whether a worker goes out or comes back."""
PROBE_SECS = 1.0
"""Between the checks of a worker that is out."""


async def within(seconds: float, work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await work
    except TimeoutError:
        raise WorkerError(f"The worker did not answer within {seconds:g} s", status=504) from None


def override(own: T | None, general: T) -> T:
    return general if own is None else own


class HealthCheck:
    def __init__(
        self,
        member: Member,
        engine: Engine,
        settings: HealthSettings,
        counters: FleetCounters,
        observer: FleetObserver,
        gone: Callable[[], None],
    ) -> None:
        self._member = member
        self._engine = engine
        self._settings = settings
        self._counters = counters
        self._observer = observer
        self._gone = gone
        self._failures = 0
        self._successes = 0
        self._described = time.monotonic()

    async def run(self) -> None:
        stalled = False
        while True:
            await self._check(describe=not stalled and self._member.health is not Status.PENDING)
            stalled = await self._wait_until_due()

    async def _wait_until_due(self) -> bool:
        """Returns whether the only reason for the check is that the worker is silent."""
        member = self._member
        if member.health is Status.READY and self._failures:
            await asyncio.sleep(RECHECK_SECS)
        elif member.health is not Status.READY or member.breaker.state is BreakerState.OPEN:
            await asyncio.sleep(RECHECK_SECS if self._successes else PROBE_SECS)
        else:
            return await self._watch_while_well()
        return False

    async def _watch_while_well(self) -> bool:
        member, own = self._member, self._member.worker.spec.health
        interval = override(own.check_interval_secs, self._settings.health_check_interval_secs)
        due = self._described + interval
        await asyncio.sleep(min(RECHECK_SECS, interval))
        while not member.check_now.is_set() and not (self._enabled and time.monotonic() >= due):
            outputs, was_busy = member.worker.outputs, member.worker.own_load
            left = due - time.monotonic() if self._enabled else PROBE_SECS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, self._settings.worker_stall_secs)):
                    await member.check_now.wait()
            stalled = was_busy and member.worker.own_load and outputs == member.worker.outputs
            if self._enabled and stalled:
                return not member.check_now.is_set() and time.monotonic() < due
        return False

    @property
    def _enabled(self) -> bool:
        own = self._member.worker.spec.health.disable_health_check
        return not override(own, self._settings.disable_health_check)

    async def _check(self, describe: bool) -> None:
        member, worker = self._member, self._member.worker
        timeout = override(worker.spec.health.timeout_secs, self._settings.health_check_timeout_secs)
        member.check_now.clear()
        outputs = worker.outputs
        try:
            if self._enabled:
                await within(timeout, self._engine.check_health())
            if describe:
                await self._describe(timeout)
        except WorkerError as error:
            self._counters.checks.add((worker.role, "failure"))
            self._failed(error, frozen=error.status == 504 and outputs == worker.outputs)
        else:
            self._counters.checks.add((worker.role, "success"))
            self._passed()

    async def _describe(self, seconds: float) -> None:
        """Learns of another model after a restart, and of adapters that were loaded since."""
        worker = self._member.worker
        self._described = time.monotonic()
        try:
            info = await within(seconds, self._engine.describe())
        except WorkerError as error:
            if error.dispatched:
                return  # It is alive, so what it said before stands.
            raise
        if replace(info, labels=worker.info.labels) == worker.info:
            worker.info = info
        else:
            self._observer.worker_left(worker)
            self._member.learn(info)
            self._observer.worker_joined(worker)

    def _failed(self, error: WorkerError, frozen: bool) -> None:
        member = self._member
        self._failures += 1
        self._successes = 0
        member.problem = error.message
        member.doubt(True)
        threshold = override(
            member.worker.spec.health.failure_threshold, self._settings.health_failure_threshold
        )
        if self._failures < threshold:
            return
        if frozen:
            # Its requests can go on elsewhere. A worker that only refuses may be finishing its own.
            self._engine.disconnect()
        if member.health is Status.READY:
            member.worker.reports = ()
            member.set_health(Status.NOT_READY)
            if self._settings.remove_unhealthy_workers:
                self._gone()

    def _passed(self) -> None:
        member = self._member
        if self._failures:
            member.breaker.worker_returned()
        self._failures = 0
        member.problem = None
        if member.health is Status.NOT_READY:
            self._successes += 1
            own = member.worker.spec.health.success_threshold
            if self._successes < override(own, self._settings.health_success_threshold):
                return
            self._observer.cache_lost(member.worker)
        self._successes = 0
        member.breaker.probe_passed()
        member.doubt(False)
        member.set_health(Status.READY)
