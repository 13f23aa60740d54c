"""Follows one lease, and feeds what happens to it back into the router's estimates."""

from collections.abc import Callable

from herder.core.events import Usage
from herder.routing.booking import Booking
from herder.routing.candidate import Candidate
from herder.routing.decision import Decision
from herder.routing.history import History
from herder.routing.mirror import Mirror
from herder.routing.policy import Placement


class Attempt:
    def __init__(
        self,
        placement: Placement,
        candidate: Candidate,
        decision: Decision,
        streams: bool,
        history: History | None,
        clock: Callable[[], float],
    ) -> None:
        """With no `history`, another worker computes the prompt, and the hits that come are that one's."""
        self._candidate = candidate
        self._decision = decision
        self._history = history
        self._clock = clock
        self._pace = placement.pace
        self._prompt = placement.prompt
        self._streams = streams
        self.uncached = (decision.length - decision.expected) * placement.scale
        self.booking = Booking(placement, candidate, self.uncached, streams)
        self.mirror: Mirror | None = None

    def prefilled(self, cached_tokens: int | None) -> None:
        decision = self._decision
        if decision.state != "waiting":
            return
        decision.state = "running"
        now = decision.first_output = self._clock()
        spent = self.booking.prefilled(now)
        if self.mirror:
            self.mirror.prefilled(self.booking)
        if cached_tokens is not None and self._history:
            self._compare(cached_tokens)
            self.uncached = decision.length * decision.scale - cached_tokens
        if self._streams:
            self._pace.prefill_rate.add(self.uncached, max(spent, 1e-6))
            self._pace.decode_secs.start(now)

    def released(self, usage: Usage | None) -> None:
        candidate, decision = self._candidate, self._decision
        now = decision.ended = self._clock()
        self.booking.released(usage is not None, now)
        if self.mirror:
            self.mirror.released(self.booking, usage is not None)
        if decision.state == "waiting":
            if usage is None:
                decision.state = "failed"
                if self._history:
                    self._history.withdraw(decision)
                return
        elif self._streams:
            self._pace.decode_secs.end(now)
        decision.state = "done"
        if usage is not None and usage.prompt_tokens:
            if self._prompt.is_text and decision.length:
                self._pace.tokens_per_word.add(usage.prompt_tokens, decision.length)
                decision.scale = usage.prompt_tokens / decision.length
            reported = usage.cached_tokens or candidate.cache.reports_hits
            if decision.cached_tokens is None and reported and self._history:
                self._compare(usage.cached_tokens)
        if self._history and self._history.size:
            self._history.count(decision)

    def _compare(self, cached_tokens: int) -> None:
        decision = self._decision
        decision.cached_tokens = cached_tokens
        self._candidate.cache.correct(self._prompt, decision.expected, int(cached_tokens / decision.scale))
