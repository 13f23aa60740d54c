"""The recent decisions, and what they tell of why the next prompt misses."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from herder.core.metrics import Metrics
from herder.routing.decision import Decision, main_reason
from herder.routing.explanation import Change
from herder.routing.fingerprint import Fingerprint, Outline
from herder.routing.keys import Keys
from herder.routing.trail import Trail

PROMPTS_PER_DECISION = 10
"""An evicted prompt is an old one, so prompts are remembered for longer than decisions."""
MAX_SEEN_BLOCKS = 2**20
MAX_OUTLINE = 2048
"""Longer conversations are not searched for a change, which bounds what a decision holds."""


BATCH = 64
LONGEST_DEFERRED = 4096
"""In ids. A longer prompt is not worth its memory in a batch."""


class History:
    """No placement depends on it, so it works in batches, which run several times faster than one by one."""

    def __init__(self, size: int, metrics: Metrics) -> None:
        self.size = size
        self._decisions: deque[tuple[Decision | None, Outline | None, list[int]]] = deque()
        """None stands for a peer's."""
        self._by_landmark: dict[int, tuple[str, Outline]] = {}
        """Recent requests, by the messages at their end, which a next turn will repeat."""
        self._seen = Trail()
        self._due: list[Callable[[], None]] = []
        metrics.before_reading.append(self._catch_up)
        self._misses = metrics.counter(
            "herder_cache_misses_total",
            "Requests, by the main reason for their cache miss.",
            "model",
            "reason",
        )
        self._missed_tokens = metrics.counter(
            "herder_cache_missed_tokens_total",
            "Prompt tokens that were not cached, by reason.",
            "model",
            "reason",
        )

    def add(self, request_id: str, prompt: Fingerprint, deepest: int, decision: Decision | None) -> None:
        due = self._due
        due.append(
            partial(
                self._add,
                request_id,
                prompt.keys,
                prompt.salt,
                prompt.grain,
                prompt.outline,
                deepest,
                decision,
            )
        )
        if len(due) >= BATCH or prompt.length > LONGEST_DEFERRED:
            self._catch_up()

    def withdraw(self, decision: Decision) -> None:
        """No worker read the prompt, so its retry does not miss for an eviction."""
        self._catch_up()
        if decision.run:
            self._seen.cut(decision.run, decision.run.known)

    def count(self, decision: Decision) -> None:
        self._due.append(partial(self._count, decision))
        if len(self._due) > 2 * BATCH:
            self._catch_up()

    def latest(self, limit: int) -> list[Decision]:
        return list(islice(self._own(), min(max(limit, 0), self.size)))

    def find(self, request_id: str) -> Decision | None:
        return next((one for one in self._own() if one.request_id == request_id), None)

    def _catch_up(self) -> None:
        due, self._due = self._due, []
        for step in due:
            step()

    def _add(
        self,
        request_id: str,
        keys: Keys,
        salt: int,
        grain: int,
        outline: Outline,
        deepest: int,
        decision: Decision | None,
    ) -> None:
        run = self._seen.add(keys, salt, deepest // grain)
        self._seen.trim(MAX_SEEN_BLOCKS, self.size * PROMPTS_PER_DECISION)
        if decision:
            decision.run, decision.seen = run, run.known * grain
        landmarks = []
        if 1 < len(outline.hashes) <= MAX_OUTLINE:
            if decision:
                decision.change = self._find_change(outline, salt)
            landmarks.append(outline.hashes[-1] ^ salt)
            if outline.last_reply is not None:
                landmarks.append(outline.hashes[outline.last_reply] ^ salt)
            for landmark in landmarks:
                self._by_landmark[landmark] = request_id, outline
        self._decisions.append((decision, outline if landmarks else None, landmarks))
        if len(self._decisions) > self.size:
            _, oldest, landmarks = self._decisions.popleft()
            for landmark in landmarks:
                if self._by_landmark.get(landmark, ("", None))[1] is oldest:
                    del self._by_landmark[landmark]

    def _count(self, decision: Decision) -> None:
        missed = decision.missed_tokens()
        for reason, tokens in missed.items():
            self._missed_tokens.add((decision.model, reason), tokens)
        if main := main_reason(missed):
            self._misses.add((decision.model, main))

    def _own(self) -> Iterator[Decision]:
        self._catch_up()
        return (entry[0] for entry in reversed(self._decisions) if entry[0])

    def _find_change(self, outline: Outline, salt: int) -> Change | None:
        hashes = outline.hashes
        for part in reversed(hashes):
            if (found := self._by_landmark.get(part ^ salt)) is None:
                continue
            earlier, before, tools_before = found[0], found[1].hashes, found[1].tools
            if hashes[: len(before)] == before[: len(hashes)]:
                return None
            # Unrelated conversations can end alike ("continue"), but do not share most of their messages.
            messages = set(before[tools_before:])
            shared = len(messages.intersection(hashes))
            if shared * 2 <= len(messages) and len(messages) > 2:
                return None
            place = next(n for n, (new, old) in enumerate(zip(hashes, before, strict=False)) if new != old)
            if place < max(outline.tools, tools_before):
                return Change("tool", place, earlier)
            return Change("message", place - outline.tools, earlier)
        return None
