"""The one attempt loop: choose a worker, run the work on it, and try again where that is right."""

import asyncio
import logging
import random
from typing import Protocol

from herder.core.capabilities import EngineInfo
from herder.core.errors import Fault, HerderError, Unavailable, WorkerError
from herder.core.metrics import Metrics
from herder.engines.base import Engine
from herder.fleet.lease import Lease
from herder.fleet.member import Member
from herder.fleet.worker import Worker
from herder.pipeline.metrics import AttemptMetrics
from herder.pipeline.run import Run
from herder.routing.query import Query
from herder.routing.router import Router
from herder.settings.gateway import RetrySettings

log = logging.getLogger(__name__)

BUDGET_LIMIT = 100.0
"""The retries that a quiet gateway has saved up."""


class Work(Protocol):
    """What one worker is asked to do."""

    query: Query

    def objection(self, info: EngineInfo) -> HerderError | None: ...

    async def attempt(self, engine: Engine, lease: Lease) -> None: ...

    def recover(self) -> bool:
        """Prepares for another attempt after a failure, if that can still give the right answer."""

    @property
    def resuming(self) -> bool:
        """Whether the next attempt continues an answer."""


class Attempts:
    """Retries that could multiply the load on a struggling fleet are paid from a budget that requests earn.

    Moving on from a worker that is dead or busy adds no work, and is free.
    """

    def __init__(self, settings: RetrySettings, router: Router, metrics: Metrics) -> None:
        self._settings = settings
        self._router = router
        self._metrics = AttemptMetrics(metrics, router.policy_name)
        self._limit = 1 if settings.disable_retries else settings.retry_max_retries
        self._budget = BUDGET_LIMIT

    async def run(self, run: Run, work: Work) -> None:
        self._budget = min(BUDGET_LIMIT, self._budget + self._settings.retry_budget_ratio)
        failed: set[Worker] = set()
        error: WorkerError | None = None
        waits = 0
        for _ in range(self._limit):
            candidates = run.pool.candidates(work.objection, failed)
            if not candidates:
                if self._limit == 1 or not (run.last_resort or run.answering):
                    break
                await asyncio.sleep(self._backoff(waits))
                waits += 1
                candidates = run.pool.candidates(work.objection, failed) or run.pool.candidates(
                    work.objection
                )
            if not candidates:
                continue
            if error and not self._may_retry(run, work, error, again=candidates[0] in failed):
                break
            with self._router.lease(work.query, candidates) as lease:
                member = run.pool.members[lease.worker]
                error = await self._attempt(run, work, member, lease)
            if error is None:
                return
            if lease.worker not in failed:
                # One request that no worker can serve must not open a breaker by itself.
                member.failed(error.fault)
            failed.add(lease.worker)
            if error.fault is Fault.CLIENT or not work.recover():
                raise error
        self._metrics.exhausted.add(("regular", run.call.endpoint))
        message = f"No worker of the model {run.pool.model!r} is available"
        if error is None or (error.fault is Fault.UNREACHABLE and not run.answering):
            cause = f". {error.message}" if error else ""
            raise Unavailable(message + cause, code="no_available_workers", retry_after=1)
        raise error

    async def _attempt(self, run: Run, work: Work, member: Member, lease: Lease) -> WorkerError | None:
        assert member.engine is not None
        run.call.worker_id = member.worker.id
        run.connection_mode = member.connection_mode
        self._metrics.started(run, member)
        try:
            await work.attempt(member.engine, lease)
        except WorkerError as error:
            self._metrics.failed(run, member, error)
            if error.fault is not Fault.CLIENT:
                log.warning("Request %s on %s: %s", run.call.id, member.worker.url, error.message)
            return error
        self._metrics.succeeded(run)
        member.succeeded()
        return None

    def _may_retry(self, run: Run, work: Work, error: WorkerError, again: bool) -> bool:
        if work.resuming:
            self._metrics.migrations.add((run.pool.model,))
        elif error.fault is Fault.WORKER or (again and error.fault is Fault.BUSY):
            if self._budget < 1:
                return False
            self._budget -= 1
        self._metrics.retries.add(("regular", run.call.endpoint))
        return True

    def _backoff(self, waits: int) -> float:
        settings = self._settings
        growth = settings.retry_backoff_multiplier ** min(waits, 64)
        milliseconds = min(settings.retry_initial_backoff_ms * growth, settings.retry_max_backoff_ms)
        return milliseconds / 1000 * (1 + random.uniform(-1, 1) * settings.retry_jitter_factor)
