"""Follows one lease, and feeds what happens to it back into the router's estimates."""

from collections.abc import Callable

from herder.core.events import Usage
from herder.routing.candidate import Candidate
from herder.routing.decision import Decision
from herder.routing.history import History
from herder.routing.policy import Placement


class Attempt:
    def __init__(
        self,
        placement: Placement,
        candidate: Candidate,
        decision: Decision,
        history: History | None,
        clock: Callable[[], float],
    ) -> None:
        """With no `history`, another worker computes the prompt, and the hits that come are that one's."""
        prompt, now = placement.prompt, placement.now
        self._candidate = candidate
        self._decision = decision
        self._history = history
        self._clock = clock
        self._pace = placement.pace
        self._prompt = prompt
        self._streams = placement.query.request.stream or not prompt.is_text
        self._claim = candidate.cache.claim(prompt, candidate.cached, now)
        self._uncached = (decision.length - decision.expected) * placement.scale
        candidate.backlog.add(self, self._uncached, self._streams, now)
        candidate.report.requests_since += 1
        candidate.report.tokens_since += placement.tokens

    def prefilled(self, cached_tokens: int | None) -> None:
        candidate, decision, rate = self._candidate, self._decision, self._pace.prefill_rate
        if decision.state != "waiting":
            return
        decision.state = "running"
        now = self._clock()
        candidate.read_report()
        candidate.cache.fulfil(self._claim, now)
        spent = candidate.backlog.remove(self, now, rate.value)
        if cached_tokens is not None and self._history:
            self._compare(cached_tokens)
            self._uncached = decision.length * decision.scale - cached_tokens
        if self._streams:
            rate.add(self._uncached, max(spent, 1e-6))
            self._pace.decode_secs.start(now)

    def released(self, usage: Usage | None) -> None:
        candidate, decision = self._candidate, self._decision
        candidate.read_report(released=1)
        if decision.state == "waiting":
            candidate.backlog.cancel(self)
            if usage is None:
                decision.state = "failed"
                candidate.cache.withdraw(self._claim, self._clock())
                if self._history:
                    self._history.withdraw(decision)
                return
            candidate.cache.fulfil(self._claim, self._clock())
        elif self._streams:
            self._pace.decode_secs.end(self._clock())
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
