"""Continuous batching: which tokens of which sequences the next step computes."""

from collections import deque
from dataclasses import dataclass

from herder.worker.blocks import BlockPool
from herder.worker.sequence import Sequence


@dataclass(frozen=True)
class Span:
    """Positions `start` to `end` of one sequence: a chunk of its prompt, or its newest token."""

    sequence: Sequence
    start: int
    end: int
    blocks: list[int]
    """Kept here since an abort may take them from the sequence while the step runs."""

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
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence)

    def schedule(self) -> list[Span]:
        spans: list[Span] = []
        budget = self.max_tokens
        while budget and (sequence := self._next(len(spans))):
            end = min(len(sequence.ids), sequence.computed + budget)
            spans.append(Span(sequence, sequence.computed, end, sequence.blocks))
            budget -= spans[-1].length
        return spans

    def advance(self, span: Span, token: int | None) -> None:
        self.pool.advance(span.sequence, span.end)
        if token is not None:
            span.sequence.ids.append(token)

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
