"""What one worker's KV cache holds: exactly where it sends events, and by estimate elsewhere."""

import logging
from collections import deque

from msgspec import Struct

from herder.core.cache_events import CacheBatch, CacheCleared
from herder.fleet.worker import Worker
from herder.routing.fingerprint import Fingerprint
from herder.routing.reported import ReportedBlocks
from herder.routing.trail import Run, Trail

log = logging.getLogger(__name__)

EVENT_LAG_SECS = 0.25
"""How long after its first token a prompt is still credited without its events."""
BLOCKS_PER_RUN = 64
"""A run costs as much memory as about this many blocks, so runs are bounded too."""
MIN_RUNS = 64
MAX_RANKS = 1024
SURPRISE_TOKENS = 128
SHRINK, GROW = 0.9, 1.25


class Claim(Struct, eq=False, gc=False):
    """The blocks that a worker is credited with for one request."""

    routed: Run | None = None
    awaited: Run | None = None


class WorkerCache:
    """Depths are in the prompt's own ids, which for text are groups of four bytes."""

    def __init__(self, worker: Worker, grain: int) -> None:
        self.limit = 0
        """The most tokens to remember."""
        self.capacity = 0
        """The tokens that the worker says it has room for, if it does."""
        self.block_size = worker.spec.kv_block_size or worker.info.block_size or grain
        self._worker = worker
        self._grain = grain
        self._listening = worker.info.capabilities.cache_events
        # Events name no model, so they cannot tell an adapter's blocks from its base model's.
        self._several_models = len(worker.info.models) > 1 or len(worker.spec.models) > 1
        self._ranks: dict[int, ReportedBlocks] = {}
        self._routed = Trail()
        self._awaited = Trail()
        self._claims: dict[Claim, Fingerprint] = {}
        self._lapsing: deque[tuple[float, Claim]] = deque()
        self._learned_capacity = float("inf")
        self.reports_hits = False

    @property
    def exact(self) -> bool:
        return bool(self._ranks)

    def depth(self, prompt: Fingerprint, now: float, guess: int = 0, unbroken: bool = False) -> int:
        """The prompt's leading ids that are cached here, or will be by the time that it starts."""
        grain = self._grain
        if not self._ranks or not prompt.reportable:
            depth = self._routed.depth(prompt.keys, prompt.salt, guess // grain) * grain
            return depth - depth % self.block_size
        depth = 0
        if self._claims:
            if self._lapsing and self._lapsing[0][0] <= now:
                self._lapse(now)
            depth = self._awaited.depth(prompt.keys, prompt.salt, guess // grain) * grain
            depth -= depth % self.block_size
        for rank in self._ranks.values():
            reported = rank.unbroken_depth(prompt, guess) if unbroken else rank.depth(prompt, guess)
            if reported > depth:
                depth = reported
        if self._several_models:
            return min(depth, self._routed.depth(prompt.keys, prompt.salt, guess // grain) * grain)
        if prompt.first_item is not None and depth > prompt.first_item:
            # Events give an item's placeholders, which are the same for every item of its size.
            routed = self._routed.depth(prompt.keys, prompt.salt, guess // grain) * grain
            depth = min(depth, max(routed, prompt.first_item))
            depth -= depth % self.block_size
        return depth

    def claim(self, prompt: Fingerprint, depth: int, now: float) -> Claim:
        claim, guess = Claim(), depth // self._grain
        if self._listening and prompt.reportable:
            self._lapse(now)
            self._claims[claim] = prompt
            if self._ranks:
                claim.awaited = self._awaited.add(prompt.keys, prompt.salt, guess)
        if not self._ranks or prompt.is_text or self._several_models or prompt.first_item is not None:
            claim.routed = self._routed.add(prompt.keys, prompt.salt, guess)
            room = min(self.capacity or self._learned_capacity, self.limit)
            runs = self.limit // self._grain // BLOCKS_PER_RUN
            self._routed.trim(int(room) // self._grain, max(runs, MIN_RUNS))
        return claim

    def fulfil(self, claim: Claim, now: float) -> None:
        """The worker has read the prompt."""
        if claim in self._claims:
            self._lapsing.append((now + EVENT_LAG_SECS, claim))

    def withdraw(self, claim: Claim, now: float) -> None:
        """The worker never read the prompt. The start that it shared with earlier ones stays."""
        if claim.routed:
            self._routed.cut(claim.routed, claim.routed.known)
        if claim.awaited:
            self._awaited.cut(claim.awaited, claim.awaited.known)
            self.fulfil(claim, now)
        else:
            self._claims.pop(claim, None)

    def correct(self, prompt: Fingerprint, expected: int, cached: int) -> None:
        """Learns from the tokens that the worker really had."""
        self.reports_hits |= cached > 0
        if not self.reports_hits:
            return  # Some engines say 0 whatever they had.
        if self._ranks:
            if cached < expected - self.block_size:
                for rank in self._ranks.values():
                    rank.missed(prompt, cached)
        elif expected > 2 * cached + SURPRISE_TOKENS:
            held = min(self._routed.size * self._grain, self._learned_capacity)
            self._learned_capacity = max(held * SHRINK, 2 * prompt.length)
        elif cached > 2 * expected + SURPRISE_TOKENS:
            self._learned_capacity *= GROW

    def apply(self, batch: CacheBatch, now: float) -> None:
        if not self._listening:
            return
        rank = self._ranks.get(batch.dp_rank)
        if rank is None:
            if len(self._ranks) >= MAX_RANKS:
                return
            rank = self._ranks[batch.dp_rank] = ReportedBlocks()
            # Most workers never send an event, so nothing was awaited before the first.
            for claim, prompt in self._claims.items():
                claim.awaited = claim.awaited or self._awaited.add(prompt.keys, prompt.salt)
        unbroken = rank.apply(batch, self._claims.values())
        if not unbroken or CacheCleared in map(type, batch.events):
            self._lapse(float("inf"))
        elif self._lapsing:
            self._lapse(now)
        self.block_size = rank.block_size or self.block_size
        if len(rank) * len(self._ranks) * max(self.block_size, self._grain) > self.limit:
            log.warning(
                "%s outgrew its share of --max-tree-size; its cache is now estimated", self._worker.name
            )
            self._listening = False
            self._ranks.clear()

    def forget(self) -> None:
        self._listening = self._worker.info.capabilities.cache_events
        self._ranks.clear()
        self._routed.clear()
        self._awaited.clear()
        self._claims.clear()
        self._lapsing.clear()

    def _lapse(self, now: float) -> None:
        while self._lapsing and self._lapsing[0][0] <= now:
            _, claim = self._lapsing.popleft()
            if self._claims.pop(claim, None) and claim.awaited:
                self._awaited.cut(claim.awaited)
