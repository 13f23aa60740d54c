"""Everything that the fleet does for one worker in the background, from first contact to removal."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from herder.core.cache_events import CacheBatch
from herder.core.capabilities import EngineInfo
from herder.core.errors import Fault, SetupError, WorkerError
from herder.engines.base import Announcer, Engine, TokenEngine
from herder.engines.connector import Connector
from herder.fleet.health import PROBE_SECS, HealthCheck, within
from herder.fleet.member import Member
from herder.fleet.metrics import FleetCounters
from herder.fleet.observer import FleetObserver
from herder.fleet.worker import Status
from herder.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

FIRST_RETRY_SECS = 0.05
DESCRIBE_SECS = 20.0


class Monitor:
    def __init__(
        self,
        member: Member,
        settings: GatewaySettings,
        connector: Connector,
        counters: FleetCounters,
        observer: FleetObserver,
    ) -> None:
        self._member = member
        self._worker = member.worker
        self._settings = settings
        self._connector = connector
        self._counters = counters
        self._observer = observer

    async def run(self, gone: Callable[[], None], split_into_ranks: Callable[[], None]) -> None:
        engine, worker = await self._first_contact(), self._worker
        worker.spec = replace(worker.spec, connection_mode=engine.connection_mode)
        has_ranks = worker.info.ranks > 1 and worker.info.capabilities.pins_ranks
        if self._settings.dp_aware and has_ranks and worker.address.rank is None:
            engine.disconnect()
            return split_into_ranks()
        self._member.engine = engine
        self._worker.spec.configure(engine, self._settings)
        self._observer.worker_joined(self._worker)
        health = HealthCheck(self._member, engine, self._settings, self._counters, self._observer, gone)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_running(health.run))
                if not self._settings.disable_load_monitoring:
                    tasks.create_task(self._keep_running(partial(self._poll_loads, engine)))
                if isinstance(engine, TokenEngine):
                    tasks.create_task(self._keep_running(partial(self._follow_cache, engine)))
                if isinstance(engine, Announcer):
                    tasks.create_task(self._check_on_change(engine))
        finally:
            engine.disconnect()
            self._observer.worker_left(self._worker)

    async def _keep_running(self, duty: Callable[[], Awaitable[None]]) -> None:
        """A fault in one duty must not leave the worker unwatched."""
        while True:
            try:
                return await duty()
            except Exception:
                log.exception("Watching worker %s failed", self._worker.name)
                await asyncio.sleep(PROBE_SECS)

    async def _first_contact(self) -> Engine:
        member = self._member
        give_up = time.monotonic() + self._settings.worker_startup_timeout_secs
        pause = FIRST_RETRY_SECS
        while True:
            try:
                detection = self._connector.detect(self._worker.spec.target(self._settings))
                engine, info = await within(DESCRIBE_SECS, detection)
                if problem := _rank_problem(self._worker.address.rank, info):
                    engine.disconnect()
                    raise SetupError(problem)
                self._worker.info = info
                return engine
            except Exception as error:
                if member.problem != str(error):
                    unexpected = not isinstance(error, WorkerError | SetupError)
                    log.info("Waiting for worker %s. %s", self._worker.name, error, exc_info=unexpected)
                member.problem = str(error)
            if time.monotonic() >= give_up:
                member.set_health(Status.FAILED)
            await asyncio.sleep(pause)
            pause = min(pause * 2, PROBE_SECS)

    async def _check_on_change(self, engine: Announcer) -> None:
        while True:
            await engine.until_change()
            self._member.check_now.set()

    async def _poll_loads(self, engine: Engine) -> None:
        while True:
            try:
                loads = await within(self._settings.health_check_timeout_secs, engine.loads())
                self._worker.reports = [load for load in loads if self._is_own(load.dp_rank)]
            except WorkerError as error:
                self._worker.reports = ()
                if error.fault in (Fault.UNREACHABLE, Fault.STALE):
                    self._member.check_now.set()
            await asyncio.sleep(self._settings.load_monitor_interval)

    async def _follow_cache(self, engine: TokenEngine) -> None:
        def deliver(batch: CacheBatch) -> None:
            if self._is_own(batch.dp_rank):
                self._observer.cache_changed(self._worker, batch)

        settings, pause = self._settings, FIRST_RETRY_SECS
        while "cache_aware" in (settings.policy, settings.prefill_policy, settings.decode_policy):
            started = time.monotonic()
            try:
                await engine.follow_cache(deliver)
            except WorkerError as error:
                self._counters.subscription_failures.add((self._worker.url, error.fault.value))
                self._observer.cache_lost(self._worker)
                if time.monotonic() - started > PROBE_SECS:
                    # This stream is the first to show that an idle worker has died.
                    self._member.check_now.set()
                    pause = FIRST_RETRY_SECS
                await asyncio.sleep(pause)
                pause = min(pause * 2, PROBE_SECS)
            else:
                # It may be restarted with events switched on.
                await asyncio.sleep(self._settings.health_check_interval_secs)

    def _is_own(self, rank: int) -> bool:
        return self._worker.address.rank in (None, rank)


def _rank_problem(rank: int | None, info: EngineInfo) -> str | None:
    if rank is None or rank == 0 == info.ranks - 1:
        return None
    if not info.capabilities.pins_ranks:
        return "Its URL names a rank, but this engine cannot be told which rank to use"
    # An HTTP worker may have ranks and not say so.
    counted = info.ranks > 1 or info.capabilities.takes_tokens
    return f"Its URL names rank {rank}, but it has {info.ranks}" if counted and rank >= info.ranks else None
