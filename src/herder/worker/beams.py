"""Beam search, by the rules of `transformers`. It sees only scores, and knows nothing of blocks."""

from dataclasses import dataclass

from herder.core.job import Logprob
from herder.core.request import Beams
from herder.worker.sequence import Candidate, Finish, Sequence


@dataclass(frozen=True)
class Path:
    """A beam's tokens, last first, so that beams share what they have in common."""

    score: float = 0.0
    last: Logprob | None = None
    before: "Path | None" = None

    def tokens(self) -> list[Logprob]:
        path: Path | None = self
        found = []
        while path and path.last:
            found.append(path.last)
            path = path.before
        return found[::-1]


@dataclass(frozen=True)
class Hypothesis:
    rating: float
    path: Path
    finish: Finish


class BeamSearch:
    def __init__(self, root: Sequence, settings: Beams) -> None:
        self._settings = settings
        self._params = root.params
        self._length = 0
        self._reports: dict[Sequence, list[Candidate]] = {}
        self.live = {root: Path()}
        self.finished: list[Hypothesis] = []
        """The best first."""

    def report(self, beam: Sequence, candidates: list[Candidate]) -> bool:
        """Returns whether every live beam has reported."""
        self._reports[beam] = candidates
        return len(self._reports) == len(self.live)

    def advance(self) -> list[tuple[Sequence, Path]]:
        """The beams of the next step, each as its parent and its own path. None are left at the end."""
        width, kept = self._settings.width_at(self._length), max(self._settings.widths)
        self._length += 1
        last_step = self._length >= self._params.max_tokens
        options = [
            (beam, Path(path.score + each.score, each.logprob, path))
            for beam, path in self.live.items()
            for each in self._reports[beam]
        ]
        options.sort(key=lambda option: -option[1].score)
        self._reports, going_on = {}, []
        for rank, (beam, path) in enumerate(options):
            assert path.last
            if not (finish := self._params.ending(path.last.id) or (last_step and Finish("length"))):
                going_on.append((beam, path))
            elif rank < (kept if last_step else width):
                self.finished.append(Hypothesis(self._rate(path.score, self._length), path, finish))
        self.finished = sorted(self.finished, key=lambda each: -each.rating)[:kept]
        settled = going_on and len(self.finished) == kept and not self._may_improve(going_on[0][1])
        return [] if settled else going_on[:width]

    def _may_improve(self, best: Path) -> bool:
        stopping = self._settings.stopping
        longest = stopping == "never" and self._settings.length_penalty > 0
        hope = self._rate(best.score, self._params.max_tokens if longest else self._length)
        return stopping != "early" and hope > self.finished[-1].rating

    def _rate(self, score: float, length: int) -> float:
        return float(score / length**self._settings.length_penalty)
