"""The generating engine: schedule, compute, deliver."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from herder.core.capabilities import Load
from herder.core.errors import HerderError
from herder.worker.cache_feed import CacheFeed
from herder.worker.generation import Generation
from herder.worker.scheduler import Scheduler, Span
from herder.worker.sequence import Candidate, Outcome, Sequence
from herder.worker.stepper import Place, Stepper

THROUGHPUT_WINDOW_SECS = 5


class Engine(Stepper):
    def __init__(
        self, scheduler: Scheduler, compute: Callable[[list[Span]], list[Outcome]], capacity: int
    ) -> None:
        super().__init__(capacity)
        self.scheduler = scheduler
        self.pool = scheduler.pool
        self.feed = CacheFeed(self.pool)
        self.compute = compute
        self.counters.update(prompt_tokens_computed=0, prompt_tokens_received=0)
        self._owners: dict[Sequence, tuple[Generation, int]] = {}
        self._recent_steps: deque[tuple[float, int]] = deque(maxlen=1000)
        self._recent_prompts: deque[tuple[int, int]] = deque(maxlen=1000)

    @contextmanager
    def generate(self, place: Place, sequences: list[Sequence]) -> Iterator[Generation]:
        """Leaving the block drops whatever has not finished."""
        self.check_open()
        generation = Generation(sequences)
        for choice, sequence in enumerate(sequences):
            self._owners[sequence] = generation, choice
            self.scheduler.add(sequence)
        place.on_abort = lambda: self._abort(generation)
        if place.aborted:
            self._abort(generation)
        self._wake.set()
        try:
            yield generation
        finally:
            self._drop(generation.sequences)

    def let_go(self, blocks: list[int]) -> None:
        """Of blocks that were kept for another worker. A sequence may be waiting for them."""
        self.pool.let_go(blocks)
        self._wake.set()

    def flush(self) -> bool:
        flushed = self.pool.flush()
        self.feed.publish()
        return flushed

    def close(self, reason: str = "The engine is shutting down") -> None:
        super().close(reason)
        self.feed.close()

    def load(self) -> Load:
        running, waiting, pool = self.scheduler.running, self.scheduler.waiting, self.pool
        since = time.monotonic() - THROUGHPUT_WINDOW_SECS
        steps = [(start, tokens) for start, tokens in self._recent_steps if start > since]
        elapsed = time.monotonic() - steps[0][0] if steps else 1
        prompt_tokens = sum(length for length, _ in self._recent_prompts)
        return Load(
            num_running_reqs=len(running),
            num_waiting_reqs=len(waiting),
            num_total_reqs=len(running) + len(waiting),
            num_waiting_uncached_tokens=sum(
                len(sequence.ids) - len(pool.find_prefix(sequence)) * pool.block_size for sequence in waiting
            ),
            num_used_tokens=pool.used * pool.block_size,
            max_total_num_tokens=pool.size * pool.block_size,
            token_usage=pool.used / pool.size,
            utilization=pool.used / pool.size,
            gen_throughput=sum(tokens for _, tokens in steps) / elapsed,
            cache_hit_rate=sum(cached for _, cached in self._recent_prompts) / (prompt_tokens or 1),
            max_running_requests=self.scheduler.max_sequences,
        )

    async def _step(self) -> bool:
        spans = self.scheduler.schedule()
        self.feed.publish()
        if not spans:
            return False
        started = time.monotonic()
        # Blocks that an abort frees meanwhile are safe to write: only `schedule` hands them out again.
        outcomes = await self._compute(self.compute, spans)
        for span, outcome in zip(spans, outcomes, strict=True):
            if span.sequence in self._owners:
                self._deliver(span, outcome)
        self._recent_steps.append((started, sum(outcome is not None for outcome in outcomes)))
        return True

    def _deliver(self, span: Span, outcome: Outcome) -> None:
        sequence = span.sequence
        generation, choice = self._owners[sequence]
        self.counters["prompt_tokens_computed"] += max(min(span.end, sequence.prompt_length) - span.start, 0)
        if span.arrival:
            self.counters["prompt_tokens_received"] += span.end - span.arrival.start
        if outcome is None:
            self.scheduler.advance(span, None)
        elif isinstance(outcome, HerderError):
            generation.fail(outcome)
            self._drop(generation.sequences)
        else:
            if not sequence.generated:
                self._recent_prompts.append((sequence.prompt_length, sequence.cached_tokens or 0))
            if isinstance(outcome, list):
                return self._advance_search(span, generation, outcome)
            self.scheduler.advance(span, outcome.token)
            if sequence.on_prefilled and outcome.logits is not None:
                sequence.on_prefilled(outcome.logits)
            generation.add(choice, outcome)
            if outcome.finish:
                self._drop([sequence])
        return None

    def _advance_search(self, span: Span, generation: Generation, candidates: list[Candidate]) -> None:
        search, parents = generation.search, generation.sequences
        assert search
        self.scheduler.advance(span, None)
        self.scheduler.park(span.sequence)
        if not search.report(span.sequence, candidates):
            return
        search.live = {
            self.scheduler.fork(parent, path.last.id): path for parent, path in search.advance() if path.last
        }
        generation.sequences = list(search.live)
        self._owners |= dict.fromkeys(search.live, (generation, 0))
        self._drop(parents)
        if not search.live:
            generation.conclude(search)

    def _abort(self, generation: Generation) -> None:
        open_choices = [choice for choice, each in enumerate(generation.sequences) if each in self._owners]
        for choice in range(generation.choices) if generation.search and open_choices else open_choices:
            generation.abort(choice)
        self._drop(generation.sequences)

    def _drop(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if self._owners.pop(sequence, None):
                self.scheduler.remove(sequence)
                self._wake.set()  # Another may have waited behind it.

    def _fail_all(self, error: HerderError) -> None:
        for generation in {generation for generation, _ in self._owners.values()}:
            generation.fail(error)
            self._drop(generation.sequences)
