"""Continuous batching: which tokens of which sequences the next step computes."""

from bisect import insort
from collections import deque
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from herder.worker.blocks import BlockPool
from herder.worker.sequence import Arrival, Sequence


@dataclass(frozen=True)
class Span:
    """Positions `start` to `end` of one sequence: a chunk of its prompt, or its newest token."""

    sequence: Sequence
    start: int
    end: int
    blocks: list[int]
    """Kept here since an abort may take them from the sequence while the step runs."""
    arrival: Arrival | None = None
    """Fills the blocks in place of a forward pass. Such a span is empty, and lies at the prompt's end."""
    copy: tuple[int, int] | None = None
    """A block to copy to another first."""

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.ids)


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence gives up its own and waits."""

    def __init__(self, pool: BlockPool, max_sequences: int, max_tokens: int) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.parked: set[Sequence] = set()
        """Beams that wait for the others of their search."""
        self.preemptions = 0
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        sequence.seniority = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.parked:
            self.parked.remove(sequence)
        else:
            (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence)

    def park(self, beam: Sequence) -> None:
        self.running.remove(beam)
        self.parked.add(beam)

    def fork(self, beam: Sequence, token: int) -> Sequence:
        """The child shares its parent's blocks, and its place in the order."""
        child = beam.branch(token)
        child.blocks, child.computed = self.pool.share(beam.blocks), beam.computed
        insort(self.running if child.blocks else self.waiting, child, key=attrgetter("seniority"))
        return child

    def schedule(self) -> list[Span]:
        spans: list[Span] = []
        budget = self.max_tokens
        while budget and (sequence := self._next(len(spans))):
            spans.append(self._span(sequence, budget))
            budget -= spans[-1].length
        if not spans and self.waiting and (holders := [beam for beam in self.parked if beam.blocks]):
            # They hold the blocks that the beams for which they wait are waiting for.
            for beam in holders:
                self.pool.release(beam)
            return self.schedule()
        return spans

    def advance(self, span: Span, token: int | None) -> None:
        self.pool.advance(span.sequence, span.end)
        if token is not None:
            span.sequence.ids.append(token)

    def _span(self, sequence: Sequence, budget: int) -> Span:
        start, length = sequence.computed, len(sequence.ids)
        arrival, sequence.arrival = sequence.arrival, None
        # The prefix that made it needless to pull the rest may have been evicted since.
        if arrival and arrival.start <= start:
            sequence.cached_tokens = length
            return Span(sequence, length, length, sequence.blocks, arrival.since(start))
        copy = self.pool.unshare_tail(sequence)
        return Span(sequence, start, min(length, start + budget), sequence.blocks, copy=copy)

    def _next(self, scheduled: int) -> Sequence | None:
        if scheduled == len(self.running):
            return self._admit()
        sequence = self.running[scheduled]
        while not self.pool.grow(sequence):
            if self._preempt() is sequence:
                return None
        return sequence

    def _preempt(self) -> Sequence:
        sequence = self.running.pop()
        self.pool.release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return sequence

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return None
        sequence = self.waiting[0]
        prefix = self.pool.find_prefix(sequence)
        if self._arrives_soon(sequence, len(prefix)) or not self.pool.admit(sequence, prefix):
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _arrives_soon(self, sequence: Sequence, position: int) -> bool:
        """Whether this very step computes the first block that the sequence lacks, as for the other
        choices of one request. Waiting a step then saves computing the prompt twice."""
        if position >= min(len(sequence.block_keys), sequence.reusable // self.pool.block_size):
            return False
        wanted = sequence.block_keys[position : position + 1]
        return any(other.block_keys[position : position + 1] == wanted for other in self.running)
