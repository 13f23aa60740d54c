"""A policy narrows the candidates with filters, scores the rest, and takes the lowest score."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from herder.core.call import Call
from herder.routing.candidate import Candidate
from herder.routing.fingerprint import Fingerprint
from herder.routing.pace import Pace

Candidates = Sequence[Candidate]
Pin = tuple[int, tuple[int, ...]]
"""A routing key's hash, and the seeds of its workers, which outlast a re-registration."""


class Placement(Struct, gc=False):
    """One request that is being placed."""

    call: Call
    model: str
    prompt: Fingerprint
    pace: Pace
    scale: float
    """Tokens for each of the prompt's ids: 1 unless they stand for text."""
    deepest: int
    """The most of those ids that any candidate has."""
    now: float
    pin: Pin | None = None
    """Set where its routing key keeps it on a worker."""

    @property
    def tokens(self) -> float:
        return self.prompt.length * self.scale


class Choice(Struct, gc=False):
    chosen: Candidate
    scored: Candidates = ()
    scores: Sequence[float] = ()


Filter = Callable[[Placement, Candidates], Candidates]
"""One that would leave nobody is passed over."""
Scorer = Callable[[Placement, Candidates], Sequence[float]]
Recorder = Callable[[Placement, Candidate], None]


class Policy(Protocol):
    def choose(self, placement: Placement, candidates: Candidates) -> Choice: ...

    def record(self, placement: Placement, chosen: Candidate) -> None:
        """Told of every placement, also of those that it did not choose."""


class Rule:
    def __init__(self, *filters: Filter, scorer: Scorer, recorder: Recorder | None = None) -> None:
        self._filters = filters
        self._scorer = scorer
        self._recorder = recorder

    def choose(self, placement: Placement, candidates: Candidates) -> Choice:
        for narrow in self._filters:
            if len(candidates) > 1:
                candidates = narrow(placement, candidates) or candidates
        if len(candidates) == 1:
            return Choice(candidates[0])
        scores = self._scorer(placement, candidates)
        best = min(scores)
        if scores.count(best) == 1:
            return Choice(candidates[scores.index(best)], candidates, scores)
        tied = [candidate for candidate, score in zip(candidates, scores, strict=True) if score == best]
        return Choice(min(tied, key=lambda one: (one.worker.load, one.last_turn)), candidates, scores)

    def record(self, placement: Placement, chosen: Candidate) -> None:
        if self._recorder is not None:
            self._recorder(placement, chosen)
