"""What happened in a run, and whether it passed."""

import re
import time
from collections import Counter
from collections.abc import Hashable, Iterable

LEAST_SHARE_OF_A_KIND = 0.5
LEAST_SHARE_OF_ALL = 0.9
SHOWN = 20


class Report:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self.failures: list[str] = []
        self.correct: Counter[Hashable] = Counter()
        self.ended: Counter[Hashable] = Counter()
        """By kind of request, less those that were lost with a killed gateway process."""
        self.errors: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.notes: list[str] = []

    def fail(self, failure: str) -> None:
        self.failures.append(f"at {time.monotonic() - self._started:.0f} s: {failure}")

    def refused(self, message: str) -> None:
        self.errors[re.sub(r"(?<=:)\d{4,}|\d{6,}", "N", message)[:160]] += 1

    def require_successes(self, kinds: Iterable[Hashable]) -> None:
        for kind in kinds:
            if self.correct[kind] < max(1, self.ended[kind] * LEAST_SHARE_OF_A_KIND):
                self.fail(f"only {self.correct[kind]} of {self.ended[kind]} succeeded: {kind}")
        if self.correct.total() < self.ended.total() * LEAST_SHARE_OF_ALL:
            self.fail(f"only {self.correct.total()} of all {self.ended.total()} requests succeeded")

    def require_events(self, events: Iterable[str]) -> None:
        for event in events:
            if not self.events[event]:
                self.fail(f"the run had no {event}")

    def __str__(self) -> str:
        lines = [f"{self.correct.total():7} of {self.ended.total()} correct, in {len(self.ended)} kinds"]
        lines += [f"{count:7} {event}" for event, count in sorted(self.events.items())]
        lines += [f"{self.errors.total():7} explicit errors"]
        lines += [f"{count:14} {error}" for error, count in self.errors.most_common(SHOWN)]
        verdict = f"FAILED, {len(self.failures)} times:" if self.failures else "PASSED"
        shown = self.failures[:SHOWN] + self.failures[SHOWN:][-SHOWN:]
        return "\n".join([*lines, *self.notes, verdict, *(f"  {failure}" for failure in shown)])
