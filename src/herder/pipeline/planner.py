"""Chooses the topology and the workers of each attempt."""

from collections.abc import Collection, Sequence
from functools import partial

from msgspec import Struct

from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError, Unavailable, Unsupported
from herder.core.media import Modality
from herder.fleet.worker import Worker
from herder.pipeline.run import Run
from herder.pipeline.split import pairing
from herder.pipeline.split.pool import SplitPool
from herder.pipeline.work import Work
from herder.routing.plan import Plan
from herder.routing.router import Router
from herder.settings.split import SplitSettings


class Lineup(Struct, gc=False):
    """The workers that an attempt may have. Without `prefill`, one of `decode` serves it alone."""

    decode: Sequence[Worker]
    prefill: Sequence[Worker] = ()
    encode: Sequence[Worker] = ()


class Planner:
    def __init__(self, settings: SplitSettings, router: Router) -> None:
        self._settings = settings
        self._router = router
        self.policy_names = router.policy_names

    def objection(self, run: Run, work: Work) -> HerderError | None:
        """Set if no workers of the pool, up or down, could serve the request."""
        pool = run.pool
        if not (isinstance(pool, SplitPool) and run.generates):
            return pool.objection(work.objection)
        if cause := pairing.pairing_objection(pool.prefill_kinds, pool.decode_kinds):
            return Unsupported(f"The model {pool.model!r} cannot be served split: {cause}", param="model")
        for modality in _to_encode(run, pool):
            if error := pairing.encoding_objection(pool.encoder_kinds, pool.prefill_kinds, modality):
                return error
        if pool.encodes and work.query.links:
            message = "Encoders take only media that the gateway has preprocessed (--mm-processing)."
            return Unsupported(message, param="messages")
        return pool.objection(work.objection)

    def lineup(self, run: Run, work: Work, avoid: Collection[Worker], strict: bool = True) -> Lineup | None:
        pool = run.pool
        if not (decode := pool.candidates(work.objection, avoid, strict)):
            return None
        if isinstance(pool, SplitPool) and run.generates:
            return self._split_lineup(run, pool, work, decode, avoid, strict)
        return Lineup(decode)

    def _split_lineup(
        self,
        run: Run,
        pool: SplitPool,
        work: Work,
        decode: Sequence[Worker],
        avoid: Collection[Worker],
        strict: bool,
    ) -> Lineup | None:
        prefill = pool.prefill.candidates(work.objection, avoid, strict)
        encode: Sequence[Worker] = ()
        if modalities := _to_encode(run, pool):
            encode = [
                w
                for each in modalities
                for w in pool.encode.candidates(partial(_cannot_encode, each), avoid, strict)
            ]
            encoders = pairing.kinds(encode)
            prefill = [
                worker
                for worker in prefill
                if all(any(pairing.feeds(one, worker, each) for one in encoders) for each in modalities)
            ]
        elif alone := self._alone(work, decode, anyway=not prefill):
            return Lineup(alone)
        if not pool.uniform:
            prefills = pairing.kinds(prefill)
            decode = [worker for worker in decode if any(pairing.pairs(one, worker) for one in prefills)]
        return Lineup(decode, prefill, list(dict.fromkeys(encode))) if prefill and decode else None

    async def plan(self, run: Run, work: Work, lineup: Lineup, avoid: Collection[Worker]) -> Plan:
        pool = run.pool
        if isinstance(pool, SplitPool):
            return await self._split_plan(run, pool, work, lineup, avoid)
        return Plan(self._router.lease(work.query, lineup.decode))

    async def _split_plan(
        self, run: Run, pool: SplitPool, work: Work, lineup: Lineup, avoid: Collection[Worker]
    ) -> Plan:
        if not pool.waitlist.length and (plan := self._place(pool, work, lineup)):
            return plan

        def place() -> Plan | None:
            now = self.lineup(run, work, avoid, strict=False)
            return self._place(pool, work, now) if now else None

        settings = self._settings
        for_prefill = bool(lineup.prefill and not self._with_room_to_prefill(lineup.prefill))
        if for_prefill and pool.waitlist.length >= settings.prefill_queue_size:
            message = "Every prefill worker is full, and so is the queue for them"
            raise HerderError(message, status=429, code="prefill_queue_full", retry_after=1)
        seconds = settings.prefill_queue_timeout_secs if for_prefill else settings.pd_admission_wait_secs
        if plan := await pool.waitlist.wait(place, seconds):
            return plan
        message = f"No {'prefill' if for_prefill else 'decode'} worker had room within {seconds:g} s"
        raise Unavailable(message, code="worker_overload_protection_shed", retry_after=1)

    def _alone(self, work: Work, decode: Sequence[Worker], anyway: bool) -> Sequence[Worker]:
        if not (least := self._settings.pd_split_min_tokens):
            return ()
        able = [worker for worker in decode if pairing.serves_alone(worker)]
        return able if anyway or not able else self._router.nearly_holding(work.query, able, least)

    def _place(self, pool: SplitPool, work: Work, lineup: Lineup) -> Plan | None:
        """None while a role has no room. A prompt that decode cannot take yet would pin prefill's blocks."""
        router, query = self._router, work.query
        decode = [w for w in lineup.decode if w.has_room]
        prefill = self._with_room_to_prefill(lineup.prefill)
        if lineup.prefill and not pool.uniform:
            prefills = pairing.kinds(prefill)
            decode = [worker for worker in decode if any(pairing.pairs(one, worker) for one in prefills)]
        if not decode or (lineup.prefill and not prefill):
            return None
        plan = Plan(router.lease(query, decode, "decode", prefills=not prefill))
        try:
            if prefill:
                if not pool.uniform:
                    prefill = [worker for worker in prefill if pairing.pairs(worker, plan.decode.worker)]
                plan.prefill = router.lease(query, prefill, "prefill")
                for item in query.media if lineup.encode else ():
                    able = [w for w in lineup.encode if pairing.feeds(w, plan.prefill.worker, item.modality)]
                    plan.encode.append(router.encoders.lease(item, able))
        except BaseException:
            plan.release()
            raise
        for lease in plan.leases:
            lease.on_release = pool.waitlist.wake
        return plan

    def _with_room_to_prefill(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        most = self._settings.prefill_max_inflight_requests_per_worker
        return [worker for worker in workers if worker.load < most] if most > 0 else workers


def _to_encode(run: Run, pool: SplitPool) -> list[Modality]:
    return list(dict.fromkeys(ref.modality for _, ref in run.request.media())) if pool.encodes else []


def _cannot_encode(modality: Modality, info: EngineInfo) -> HerderError | None:
    return None if modality in info.capabilities.encodes else Unsupported(f"It encodes no {modality}")
