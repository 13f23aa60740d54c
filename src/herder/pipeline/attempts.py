"""The one attempt loop: choose workers, run the work on them, and try again where that is right."""

import asyncio
import logging
import random

from herder.core.errors import Fault, Unavailable, WorkerError
from herder.core.handoff import Role
from herder.core.metrics import Metrics
from herder.core.spans import UNTRACED
from herder.fleet.lease import Lease
from herder.fleet.member import Member
from herder.fleet.worker import Worker
from herder.pipeline.metrics import AttemptMetrics
from herder.pipeline.planner import Planner
from herder.pipeline.run import Run
from herder.pipeline.split.legs import Legs
from herder.pipeline.split.metrics import HandoffMetrics
from herder.pipeline.split.text import SplitPost
from herder.pipeline.split.tokens import SplitGeneration
from herder.pipeline.work import Work
from herder.routing.plan import Plan
from herder.settings.gateway import RetrySettings

log = logging.getLogger(__name__)

BUDGET_LIMIT = 100.0
"""The retries that a quiet gateway has saved up."""
LONGEST_ADVISED_WAIT = 1.0
"""A worker that asks for a longer one is not tried again; the client gets its `Retry-After`."""
RESUME_WAIT_SECS = 3.0
RESUME_POLL_SECS = 0.1


class Attempts:
    """Retries that could multiply the load on a struggling fleet are paid from a budget that requests earn.

    A request's first move to another worker is free, and so is moving on from one that is dead or busy.
    """

    def __init__(self, settings: RetrySettings, planner: Planner, metrics: Metrics) -> None:
        self._settings = settings
        self._planner = planner
        self._metrics = AttemptMetrics(metrics, planner.policy_names)
        self._handoffs = HandoffMetrics(metrics)
        self._limit = 1 if settings.disable_retries else settings.retry_max_retries
        self._budget = BUDGET_LIMIT

    async def run(self, run: Run, work: Work) -> None:
        if self._budget < BUDGET_LIMIT:
            self._budget = min(BUDGET_LIMIT, self._budget + self._settings.retry_budget_ratio)
        failed: set[Worker] = set()
        error: WorkerError | None = None
        role: Role = "regular" if run.pool.topology == "regular" else "decode"
        used = waits = 0
        while used < self._limit:
            used += 1
            lineup, again = self._planner.lineup(run, work, failed), False
            if not lineup:
                if not self._worth_waiting(run, error):
                    break
                await self._wait_for_workers(run, work, self._backoff(waits))
                waits += 1
                if again := not (lineup := self._planner.lineup(run, work, failed)):
                    lineup = self._planner.lineup(run, work, failed, strict=False)
                if not lineup and not work.resuming:
                    continue
            if not lineup or (error and not self._may_retry(run, work, error, failed, again)):
                break
            if error:
                self._metrics.retries.add((role, run.call.endpoint))
            with await self._planner.plan(run, work, lineup, failed) as plan:
                failure = await self._attempt(run, work, plan)
            if failure is None:
                return
            error, worker = failure
            role = worker.role
            if not error.dispatched and worker not in failed and self._limit > 1:
                used -= 1  # Many workers can die together, and finding that out costs them nothing.
            failed.add(worker)
            if error.fault is Fault.CLIENT or not work.recover():
                raise error
        self._metrics.exhausted.add((role, run.call.endpoint))
        message = f"No worker of the model {run.pool.model!r} is available"
        if error is None or (error.fault is Fault.UNREACHABLE and not run.answering):
            cause = f". {error.message}" if error else ""
            raise Unavailable(message + cause, code="no_available_workers", retry_after=1)
        raise error

    async def _attempt(self, run: Run, work: Work, plan: Plan) -> tuple[WorkerError, Worker] | None:
        """Returns a failure with the worker whose it was."""
        members = run.pool.members  # Replaced, not changed, when the fleet changes.
        for lease in plan.leases:
            self._metrics.started(run, members[lease.worker])
            if run.call.span is not UNTRACED:
                _trace(run, lease, members[lease.worker])
        answering = members[plan.decode.worker]
        run.call.worker_id = answering.worker.id
        run.connection_mode = answering.connection_mode
        legs = Legs(run, plan, self._handoffs) if plan.prefill else None
        engine: object = answering.engine
        if legs:
            engine = SplitGeneration(legs) if run.pool.format else SplitPost(legs)
        elif run.pool.topology == "pd" and run.generates:
            self._handoffs.outcomes.add((run.pool.model, "skipped"))
        try:
            await work.attempt(engine, plan.decode)
        except WorkerError as error:
            for lease in plan.leases:  # One leg's error may name another.
                members[lease.worker].secrets.hide_in(error)
            culprit = legs.culprit(error) if legs else plan.decode
            culprit.span.end(error)
            member = members[culprit.worker]
            self._note_failure(run, member, error)
            # Its frames hold the error, and that cycle would keep the request until a collection.
            return error.with_traceback(None), member.worker
        except asyncio.CancelledError:
            awaited = legs.awaited if legs else plan.decode
            run.connection_mode = members[awaited.worker].connection_mode
            if run.call.overdue and awaited.worker_is_silent:
                _blame(run, members[awaited.worker], Fault.WORKER)
            raise
        self._metrics.succeeded(run)
        answering.succeeded()
        return None

    def _note_failure(self, run: Run, member: Member, error: WorkerError) -> None:
        role, run.connection_mode = member.worker.role, member.connection_mode
        if role != "regular":
            error.message = f"The {role} leg ({member.connection_mode}) failed. {error.message}"
        self._metrics.failed(run, member, error)
        _blame(run, member, error.fault)
        if error.fault is not Fault.CLIENT:
            log.warning(
                "Request %s on %s: %s", run.call.id, member.worker.name, error.message, extra=run.call.logged
            )

    def _worth_waiting(self, run: Run, error: WorkerError | None) -> bool:
        if error and (error.fault is Fault.STALE or (error.retry_after or 0) > LONGEST_ADVISED_WAIT):
            return False
        return self._limit > 1 and (run.last_resort or run.answering)

    async def _wait_for_workers(self, run: Run, work: Work, backoff: float) -> None:
        await asyncio.sleep(backoff)
        # A client can repeat a request, but not half of an answer, so that waits for a worker to return.
        for _ in range(round(RESUME_WAIT_SECS / RESUME_POLL_SECS) if work.resuming else 0):
            if run.pool.has_trusted():
                break
            await asyncio.sleep(RESUME_POLL_SECS)

    def _may_retry(self, run: Run, work: Work, error: WorkerError, failed: set[Worker], again: bool) -> bool:
        if work.resuming:
            self._metrics.migrations.add((run.pool.model,))
        elif error.dispatched and (again or (error.fault is Fault.WORKER and len(failed) > 1)):
            if self._budget < 1:
                return False
            self._budget -= 1
        return True

    def _backoff(self, waits: int) -> float:
        settings = self._settings
        growth = settings.retry_backoff_multiplier ** min(waits, 64)
        milliseconds = min(settings.retry_initial_backoff_ms * growth, settings.retry_max_backoff_ms)
        return milliseconds / 1000 * (1 + random.uniform(-1, 1) * settings.retry_jitter_factor)


def _trace(run: Run, lease: Lease, member: Member) -> None:
    worker = lease.worker
    lease.span = run.call.span.child(
        "generate" if worker.role == "regular" else worker.role,
        worker_id=worker.id,
        model=run.pool.model,
        transport=member.connection_mode,
    )


def _blame(run: Run, member: Member, fault: Fault) -> None:
    if fault in (Fault.STALE, Fault.UNREACHABLE):
        member.check_now.set()
    if fault is Fault.UNREACHABLE:
        member.doubt(True)
    if fault in (Fault.WORKER, Fault.UNREACHABLE) and member.worker not in run.blamed:
        run.blamed.add(member.worker)
        member.failed()
