"""How many requests are served at once, and who is next."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from herder.core.call import Call
from herder.core.errors import HerderError, Unavailable
from herder.core.metrics import Cell, Metrics
from herder.peers.ledger import Need, Slot, Tokens
from herder.peers.limits import Limits
from herder.pipeline.tenants.priorities import CLASSES, Priorities
from herder.pipeline.waiting import Waiter, Waiting
from herder.settings.gateway import GatewaySettings

RETRY_AFTER_SECS = 1
COMPANY_SECS = 10.0
"""For this long after a tenant's request, no other may hold every place."""
NO_PLACE = frozenset(
    f"{prefix}queue_{cause}" for prefix in ("", "scheduler_") for cause in ("full", "timeout")
)
"""The codes of the errors after which the same request may get a place."""


@dataclass(eq=False)
class Lane:
    """One priority class, or all requests where there are no classes."""

    name: str
    needs: Sequence[Need]
    queue_place: Slot
    timeout_secs: float
    starvation_secs: float = math.inf
    waiting: Waiting = field(default_factory=Waiting)
    serving: int = 0
    last_turn: float = 0.0
    own_slot: Slot | None = None
    """Set if it is all that a request needs, and no peer has a say in it."""

    def __post_init__(self) -> None:
        match self.needs:
            case [Slot(shared=False) as slot]:
                self.own_slot = slot


class Admission:
    def __init__(self, settings: GatewaySettings, metrics: Metrics, limits: Limits) -> None:
        self._limits = limits
        self._priorities = Priorities(settings, metrics) if settings.priority_scheduler_enabled else None
        self._lanes = lanes = _lanes(settings, self._priorities)
        self._code_prefix = "scheduler_" if self._priorities else ""
        self._serving: dict[str, int] = {}
        self._all_but_one = max(settings.max_concurrent_requests - 1, 0)
        self._latest: dict[str, float] = {}
        """When each of the last two accounts asked."""
        self._dispatcher: asyncio.Task[None] | None = None
        counter, gauge = metrics.counter, metrics.gauge
        self._decisions = counter("smg_http_rate_limit_total", "Admission decisions.", "result")
        self._outcomes = counter("smg_scheduler_admit_total", "Admissions by class.", "class", "outcome")
        self._admitted = metrics.by_key(self._cells_for_admitting)
        self._promotions = counter(
            "smg_scheduler_starvation_promotion_total", "Requests let ahead for their long wait.", "class"
        )
        self._waits = metrics.histogram("smg_scheduler_queue_wait_seconds", "Waits for a place.", "class")
        gauge(
            "smg_admission_inflight",
            "Requests being served.",
            read=lambda: [((), sum(self._serving.values()))],
        )
        gauge(
            "herder_admission_queued",
            "Requests waiting.",
            read=lambda: [((), sum(len(lane.waiting) for lane in lanes))],
        )
        gauge(
            "smg_scheduler_inflight",
            "Requests being served.",
            "class",
            read=lambda: [((lane.name,), lane.serving) for lane in lanes],
        )
        gauge(
            "smg_scheduler_queue_depth",
            "Requests waiting.",
            "class",
            read=lambda: [((lane.name,), len(lane.waiting)) for lane in lanes],
        )

    async def enter(self, call: Call) -> Lane:
        """Holds a place, until the result is given to `leave`."""
        rank = self._priorities.rank(call) if self._priorities else 0
        lane = self._lanes[rank]
        behind = self._dispatcher and any(other.waiting for other in self._lanes[: rank + 1])
        if self._all_but_one:
            self._note(call.account)
            behind = behind or self._must_leave_room(call.account)
        limits, slot = self._limits, lane.own_slot
        if not behind and (limits.take_own(slot) if slot else not await limits.take(*lane.needs)):
            self._seat(lane, call.account)
        else:
            with call.span.child("queue", priority=lane.name):
                await self._wait(lane, call.account)
        allowed, admitted = self._admitted[lane.name]
        allowed.value += 1
        admitted.value += 1
        return lane

    def leave(self, lane: Lane, account: str) -> None:
        lane.serving -= 1
        if count := self._serving.pop(account) - 1:
            self._serving[account] = count
        if lane.own_slot:
            self._limits.release_own(lane.own_slot)
        else:
            self._limits.release(*lane.needs)
        if self._all_but_one and any(lane.waiting for lane in self._lanes):
            self._wake()

    async def close(self) -> None:
        if dispatcher := self._dispatcher:
            dispatcher.cancel()
            await asyncio.wait([dispatcher])

    def _cells_for_admitting(self, name: str) -> tuple[Cell, Cell]:
        return self._decisions.cell(("allowed",)), self._outcomes.cell((name, "admitted"))

    def _note(self, account: str) -> None:
        self._latest.pop(account, None)
        self._latest[account] = time.monotonic()
        if len(self._latest) > 2:
            del self._latest[next(iter(self._latest))]

    def _must_leave_room(self, account: str) -> bool:
        if not 0 < self._all_but_one <= self._serving.get(account, 0):
            return False
        since = time.monotonic() - COMPANY_SECS
        return any(other != account and asked > since for other, asked in self._latest.items())

    def _wake(self) -> None:
        self._dispatcher = self._dispatcher or asyncio.create_task(self._dispatch())

    def _seat(self, lane: Lane, account: str) -> None:
        lane.serving += 1
        self._serving[account] = self._serving.get(account, 0) + 1

    async def _wait(self, lane: Lane, account: str) -> None:
        # A displaced waiter leaves its place in the queue to the one that displaced it.
        if await self._limits.take(lane.queue_place) and not lane.waiting.displace_for(account):
            raise self._full(lane)
        lane.waiting.add(waiter := Waiter(account))
        self._wake()
        answer = waiter.admitted
        try:
            await asyncio.wait([answer], timeout=lane.timeout_secs)
        except asyncio.CancelledError:
            if answer.done() and answer.result():
                self.leave(lane, account)
            raise
        finally:
            lane.waiting.remove(waiter)
            if not answer.done() or answer.result():
                self._limits.release(lane.queue_place)
        self._waits.observe((lane.name,), time.monotonic() - waiter.since)
        if not answer.done():
            message = f"The request waited {lane.timeout_secs:g} s for a place"
            raise self._refusal(Unavailable(message), lane, "queue_timeout")
        if not answer.result():
            raise self._full(lane)

    async def _dispatch(self) -> None:
        try:
            while lane := await self._limits.acquire(self._choices):
                if waiter := lane.waiting.next(self._serving):
                    self._seat(lane, waiter.account)
                    waiter.admitted.set_result(True)
                    lane.last_turn = time.monotonic()
                    if any(other.waiting for other in self._lanes[: self._lanes.index(lane)]):
                        self._promotions.add((lane.name,))
                else:
                    self._limits.release(*lane.needs)
        finally:
            self._dispatcher = None

    def _choices(self) -> dict[Lane, Sequence[Need]]:
        """Higher classes first. A class that has had no turn for too long goes ahead of them, once."""
        now = time.monotonic()
        lanes = [lane for lane in self._lanes if not all(map(self._must_leave_room, lane.waiting.accounts))]
        if len(lanes) > 1:
            lanes.sort(key=lambda lane: now - max(lane.waiting.since, lane.last_turn) < lane.starvation_secs)
        return {lane: lane.needs for lane in lanes}

    def _full(self, lane: Lane) -> HerderError:
        message = "The gateway is at its limit of requests and its queue is full"
        return self._refusal(HerderError(message, status=429), lane, "queue_full")

    def _refusal(self, error: HerderError, lane: Lane, cause: str) -> HerderError:
        self._decisions.add(("rejected",))
        self._outcomes.add((lane.name, f"rejected_{cause}"))
        error.code, error.retry_after = self._code_prefix + cause, RETRY_AFTER_SECS
        return error


def _lanes(settings: GatewaySettings, priorities: Priorities | None) -> list[Lane]:
    limit, rate = settings.max_concurrent_requests, settings.rate_limit_tokens_per_second
    places = max(4096, 1024 * (os.cpu_count() or 1)) if limit < 0 else limit
    needs: list[Need] = [Slot("requests", places, shared=limit > 0)] if places else []
    if rate:
        needs.append(Tokens("request rate", rate, burst=max(1.0, limit if limit > 0 else rate)))
    shared = limit > 0 or rate > 0
    if not priorities:
        return [
            Lane("default", needs, Slot("queue", settings.queue_size, shared), settings.queue_timeout_secs)
        ]
    lanes = []
    for name, terms, reserved in zip(CLASSES, priorities.terms, priorities.reservations(places), strict=True):
        queue_place = Slot(f"queue {name}", int(terms.queue_size), shared)
        lanes.append(
            Lane(name, needs, queue_place, terms.queue_timeout_secs, terms.starvation_threshold_secs)
        )
        if reserved:
            places -= reserved
            needs = [*needs, Slot(f"requests below {name}", places, shared=limit > 0)]
    return lanes
