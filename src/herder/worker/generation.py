"""One request's output, as its caller reads it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from herder.core.errors import HerderError
from herder.core.job import Logprob
from herder.worker.beams import BeamSearch
from herder.worker.sequence import Finish, Sample, Sequence


@dataclass
class Delta:
    """What one choice produced since the caller last read."""

    choice: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None


class Generation:
    """Unread output gathers in one delta a choice, so a slow reader holds up nobody and queues nothing."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.first = first = sequences[0]
        self.sequences = sequences
        """Of a search, the live beams."""
        self.search = BeamSearch(first, first.params.beams) if first.params.beams else None
        self.choices = first.params.beams.results if first.params.beams else len(sequences)
        self.receipt = ""
        """For a decode worker, once the prompt's blocks are kept for one."""
        self._unread: dict[int, Delta] = {}
        self._error: HerderError | None = None
        self._changed = asyncio.Event()

    def add(self, choice: int, sample: Sample) -> None:
        delta = self._delta(choice)
        delta.tokens.append(sample.token)
        if sample.logprob:
            delta.logprobs.append(sample.logprob)
        delta.finish = sample.finish

    def conclude(self, search: BeamSearch) -> None:
        if len(search.finished) < self.choices:
            return self.fail(HerderError("Too few tokens are allowed for this many beams", status=400))
        for choice, best in enumerate(search.finished[: self.choices]):
            delta, tokens = self._delta(choice), best.path.tokens()
            delta.tokens, delta.finish = [each.id for each in tokens], best.finish
            delta.logprobs = [] if self.first.params.logprobs is None else tokens
        return None

    def abort(self, choice: int) -> None:
        self._delta(choice).finish = Finish("abort")

    def fail(self, error: HerderError) -> None:
        self._error = error
        self._changed.set()

    async def deltas(self, stream: bool = True) -> AsyncIterator[Delta]:
        """Without `stream`, each choice comes whole and in order, once all have finished."""
        unfinished = self.choices
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            if stream or sum(delta.finish is not None for delta in self._unread.values()) == unfinished:
                unread, self._unread = self._unread, {}
                for _, delta in sorted(unread.items()):
                    unfinished -= delta.finish is not None
                    yield delta
            if self._error and unfinished:
                raise self._error

    def _delta(self, choice: int) -> Delta:
        self._changed.set()
        return self._unread.setdefault(choice, Delta(choice))
