"""The one attempt loop: choose a worker, run the work on it, and try again where that is right."""

import asyncio
import logging
import random
from collections.abc import Sequence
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
LONGEST_ADVISED_WAIT = 1.0
"""A worker that asks for a longer one is not tried again; the client gets its `Retry-After`."""
RESUME_WAIT_SECS = 3.0
RESUME_POLL_SECS = 0.1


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

    A request's first move to another worker is free, and so is moving on from one that is dead or busy.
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
        used = waits = 0
        while used < self._limit:
            used += 1
            candidates = run.pool.candidates(work.objection, failed)
            if not candidates:
                if not self._worth_waiting(run, error):
                    break
                candidates = await self._wait_for_workers(run, work, failed, self._backoff(waits))
                waits += 1
                if not candidates and not work.resuming:
                    continue
            if not candidates or (error and not self._may_retry(run, work, error, failed, candidates[0])):
                break
            with self._router.lease(work.query, candidates) as lease:
                error = await self._attempt(run, work, run.pool.members[lease.worker], lease)
            if error is None:
                return
            if not error.dispatched and lease.worker not in failed and self._limit > 1:
                used -= 1  # Many workers can die together, and finding that out costs them nothing.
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
        outputs = member.worker.outputs
        try:
            await work.attempt(member.engine, lease)
        except WorkerError as error:
            self._metrics.failed(run, member, error)
            _blame(run, member, error.fault)
            if error.fault is not Fault.CLIENT:
                log.warning("Request %s on %s: %s", run.call.id, member.worker.url, error.message)
            return error
        except asyncio.CancelledError:
            if run.call.overdue and member.worker.outputs == outputs:
                _blame(run, member, Fault.WORKER)
            raise
        self._metrics.succeeded(run)
        member.succeeded()
        return None

    def _worth_waiting(self, run: Run, error: WorkerError | None) -> bool:
        if error and (error.fault is Fault.STALE or (error.retry_after or 0) > LONGEST_ADVISED_WAIT):
            return False
        return self._limit > 1 and (run.last_resort or run.answering)

    async def _wait_for_workers(
        self, run: Run, work: Work, failed: set[Worker], backoff: float
    ) -> Sequence[Worker]:
        await asyncio.sleep(backoff)
        # A client can repeat a request, but not half of an answer, so that waits for a worker to return.
        for _ in range(round(RESUME_WAIT_SECS / RESUME_POLL_SECS) if work.resuming else 0):
            if run.pool.has_trusted():
                break
            await asyncio.sleep(RESUME_POLL_SECS)
        return run.pool.candidates(work.objection, failed) or run.pool.candidates(work.objection)

    def _may_retry(self, run: Run, work: Work, error: WorkerError, failed: set[Worker], next: Worker) -> bool:
        again = next in failed
        if work.resuming:
            self._metrics.migrations.add((run.pool.model,))
        elif error.dispatched and (again or (error.fault is Fault.WORKER and len(failed) > 1)):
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


def _blame(run: Run, member: Member, fault: Fault) -> None:
    if fault in (Fault.STALE, Fault.UNREACHABLE):
        member.check_now.set()
    if fault is Fault.UNREACHABLE:
        member.doubt(True)
    if fault in (Fault.WORKER, Fault.UNREACHABLE) and member.worker not in run.blamed:
        run.blamed.add(member.worker)
        member.failed()
