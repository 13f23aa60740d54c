"""One placement, kept in numbers and hashes until someone asks for its explanation."""

import math
from array import array
from operator import attrgetter
from typing import Literal

from herder.routing.explanation import CandidateScore, Change, Explanation, Reason
from herder.routing.policy import Choice, Placement
from herder.routing.pool import Pool
from herder.routing.trail import Run

_CACHED, _LOAD = attrgetter("cached"), attrgetter("worker.load")


class Decision:
    """Lengths are in the prompt's own ids, and `scale` turns them into tokens."""

    def __init__(self, placement: Placement, pool: Pool, choice: Choice, policy: str) -> None:
        chosen, prompt = choice.chosen, placement.prompt
        self.request_id = placement.call.id
        self.model = placement.model
        self.policy = policy
        self.time = placement.now
        self.state: Literal["waiting", "running", "done", "failed"] = "waiting"
        self.worker_id = chosen.worker.id
        self.exact = chosen.cache.exact and not prompt.is_text
        self.scale = placement.scale
        self.length = prompt.length
        self.block_size = max(chosen.cache.block_size, prompt.grain)
        # An engine always computes the last token, and so the block that has it.
        self.cacheable = max(self.length - 1, 0) // chosen.cache.block_size * chosen.cache.block_size
        self.expected = min(chosen.cached, self.cacheable)
        self.deepest = min(placement.deepest, self.cacheable)
        self.first_output: float | None = None
        self.ended: float | None = None
        self.seen = 0
        """How much of the prompt had been sent to any worker before."""
        self.run: Run | None = None
        self.change: Change | None = None
        self.cached_tokens: int | None = None
        self._worker_ids = pool.worker_ids
        self._depths = array("I", map(_CACHED, pool.candidates))
        self._loads = array("I", map(_LOAD, pool.candidates))
        self._scores = array("d", choice.scores)
        every = choice.scored is pool.candidates or choice.scored == pool.candidates
        self._scored = pool.worker_ids if every else [one.worker.id for one in choice.scored]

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
        scale, missed = self.scale, self.missed_tokens()
        scores = dict(zip(self._scored, self._scores, strict=True))
        rows = list(zip(self._worker_ids, self._depths, self._loads, strict=True))
        if most_candidates and len(rows) > most_candidates:
            rows.sort(key=lambda row: (row[0] != self.worker_id, scores.get(row[0], math.inf)))
            del rows[most_candidates:]
        scores = {worker: round(scores[worker], 4) for worker, *_ in rows if worker in scores}
        return Explanation(
            request_id=self.request_id,
            model=self.model,
            policy=self.policy,
            age_secs=round(now - self.time, 3),
            state=self.state,
            first_output_secs=None if self.first_output is None else round(self.first_output - self.time, 4),
            duration_secs=None if self.ended is None else round(self.ended - self.time, 4),
            worker_id=self.worker_id,
            index="exact" if self.exact else "approximate",
            prompt_tokens=round(self.length * scale),
            expected_cached_tokens=round(self.expected * scale),
            cached_tokens=self.cached_tokens,
            reason=main_reason(missed),
            missed_tokens=missed,
            changed_at=self.change if "changed" in missed else None,
            candidates=[
                CandidateScore(worker, round(min(depth, self.cacheable) * scale), load, scores.get(worker))
                for worker, depth, load in rows
            ],
        )


def main_reason(missed: dict[Reason, int]) -> Reason | None:
    return max(missed, key=missed.__getitem__) if missed else None
