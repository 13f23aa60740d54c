"""One placement, kept in numbers and hashes until someone asks for its explanation."""

import math
from array import array
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import asdict

from herder.routing.explanation import CandidateScore, Change, Explanation, Leg, Reason
from herder.routing.policy import Choice, Placement
from herder.routing.pool import Pool
from herder.routing.trail import Run

_CACHED, _LOAD = attrgetter("cached"), attrgetter("worker.load")


class Decision(Struct, eq=False, gc=False):
    """Lengths are in the prompt's own ids, and `scale` turns them into tokens."""

    request_id: str
    model: str
    policy: str
    time: float
    worker_id: str
    exact: bool
    scale: float
    length: int
    block_size: int
    cacheable: int
    expected: int
    deepest: int
    _worker_ids: list[str]
    _depths: "array[int]"
    _loads: "array[int]"
    _scored: Sequence[str] = ()
    _scores: Sequence[float] = ()
    state: Literal["waiting", "running", "done", "failed"] = "waiting"
    first_output: float | None = None
    ended: float | None = None
    seen: int = 0
    """How much of the prompt had been sent to any worker before."""
    run: Run | None = None
    change: Change | None = None
    cached_tokens: int | None = None
    decode: "Decision | None" = None
    """Where this is the prefill leg of a split request."""

    @classmethod
    def of(cls, placement: Placement, pool: Pool, choice: Choice, policy: str) -> Self:
        chosen, prompt = choice.chosen, placement.prompt
        block_size = chosen.cache.block_size
        # An engine always computes the last token, and so the block that has it.
        cacheable = prompt.length and (prompt.length - 1) // block_size * block_size
        decision = cls(
            placement.call.id,
            placement.model,
            policy,
            placement.now,
            chosen.worker.id,
            not prompt.is_text and chosen.cache.exact,
            placement.scale,
            prompt.length,
            max(block_size, prompt.grain),
            cacheable,
            min(chosen.cached, cacheable),
            min(placement.deepest, cacheable),
            pool.worker_ids,
            array("I", map(_CACHED, pool.candidates)),
            array("I", map(_LOAD, pool.candidates)),
        )
        if scored := choice.scored:
            every = scored is pool.candidates or scored == pool.candidates
            decision._scored = pool.worker_ids if every else [one.worker.id for one in scored]
            decision._scores = array("d", choice.scores)
        return decision

    def missed_tokens(self) -> dict[Reason, int]:
        """Splits the uncached tokens by who had them: another worker, one that lost them, or nobody."""
        scale = self.scale
        cached = self.expected if self.cached_tokens is None else self.cached_tokens / scale
        # Text is matched less precisely than the worker counts it.
        slack = self.block_size + (0 if self.exact else self.length // 20)
        moved = max(self.deepest - max(cached, self.expected), 0)
        known = max(min(self.seen, self.cacheable), self.deepest, cached)
        evicted = known - cached - moved
        missed: dict[Reason, int] = {}
        if moved:
            missed["moved"] = round(moved * scale)
        if evicted >= slack:
            missed["evicted"] = round(evicted * scale)
        if self.length - known > self.block_size or not known:
            missed["changed" if self.change else "new"] = round((self.length - known) * scale)
        return missed

    def explain(self, now: float, most_candidates: int | None = None) -> Explanation:
        missed = self.missed_tokens()
        return Explanation(
            **asdict(self._leg(most_candidates)),
            request_id=self.request_id,
            model=self.model,
            age_secs=round(now - self.time, 3),
            index="exact" if self.exact else "approximate",
            prompt_tokens=round(self.length * self.scale),
            expected_cached_tokens=round(self.expected * self.scale),
            cached_tokens=self.cached_tokens,
            reason=main_reason(missed),
            missed_tokens=missed,
            changed_at=self.change if "changed" in missed else None,
            decode=self.decode._leg(most_candidates) if self.decode else None,
        )

    def _leg(self, most_candidates: int | None) -> Leg:
        scale, scores = self.scale, dict(zip(self._scored, self._scores, strict=True))
        rows = list(zip(self._worker_ids, self._depths, self._loads, strict=True))
        if most_candidates and len(rows) > most_candidates:
            rows.sort(key=lambda row: (row[0] != self.worker_id, scores.get(row[0], math.inf)))
            del rows[most_candidates:]
        scores = {worker: round(scores[worker], 4) for worker, *_ in rows if worker in scores}
        return Leg(
            worker_id=self.worker_id,
            policy=self.policy,
            state=self.state,
            first_output_secs=None if self.first_output is None else round(self.first_output - self.time, 4),
            duration_secs=None if self.ended is None else round(self.ended - self.time, 4),
            candidates=[
                CandidateScore(worker, round(min(depth, self.cacheable) * scale), load, scores.get(worker))
                for worker, depth, load in rows
            ],
        )


def main_reason(missed: dict[Reason, int]) -> Reason | None:
    return max(missed, key=missed.__getitem__) if missed else None
