"""Workloads that replay a trace, shrunk or as recorded."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from herder.core.errors import SetupError
from herder.sim.engine import EngineModel
from herder.sim.load.prompts import Prompt
from herder.sim.load.traces import Conversations, Recorded, RequestLog
from herder.sim.load.workload import Session, Turn, Workload


@dataclass(frozen=True, kw_only=True)
class Replay:
    engine: EngineModel
    warmup: float = 0.0
    speedup: float = 1.0
    """Recorded times are divided by this."""
    prompt_divisor: int = 1
    output_divisor: int = 1
    max_prompt_tokens: int | None = None
    """Requests that were recorded with a longer prompt are left out."""
    min_output_tokens: int = 1
    max_output_tokens: int | None = None

    def _kept(self, requests: list[Recorded]) -> list[Recorded]:
        limit = self.max_prompt_tokens or math.inf
        return [request for request in requests if request.prompt_tokens <= limit]

    def _nothing_kept(self, name: str) -> SetupError:
        return SetupError(f"{name}: every prompt is over {self.max_prompt_tokens} tokens, and so left out")

    def _turn(self, request: Recorded, owner: int, seed: int, think: float = 0.0) -> Turn:
        # A tail that has no block id is dropped, since the next turn could not repeat it.
        known = min(request.prompt_tokens, len(request.blocks.ids) * request.blocks.size)
        length = max((known or request.prompt_tokens) // self.prompt_divisor, 1)
        output = max(request.output_tokens // self.output_divisor, self.min_output_tokens)
        prompt = Prompt(request.blocks, length, self.prompt_divisor, owner, seed)
        return Turn(prompt, min(output, self.max_output_tokens or output), think)


@dataclass(frozen=True, kw_only=True)
class ConversationReplay(Replay):
    """Each user joins a conversation at a random turn, and then works through others from their start."""

    concurrency: int
    duration: float
    max_think_time: float = math.inf
    """Applied before `speedup`."""

    def build(self, trace: Conversations, *, seed: int, workers: int) -> Workload:
        conversations = [kept for turns in trace.conversations if (kept := self._kept(turns))]
        if not conversations:
            raise self._nothing_kept(trace.name)

        def sessions() -> Iterator[Session]:
            for user in range(self.concurrency):
                yield Session(0.0, self._user(conversations, random.Random(f"{seed}/{user}"), seed))

        return Workload(
            sessions=sessions,
            duration=self.duration,
            warmup=self.warmup,
            seed=seed,
            workers=workers,
            engine=self.engine,
        )

    def _user(self, conversations: list[list[Recorded]], rng: random.Random, seed: int) -> Iterator[Turn]:
        requests = rng.choice(conversations)
        requests = requests[rng.randrange(len(requests)) :]
        while True:
            owner = rng.getrandbits(62)
            for request in requests:
                yield self._turn(request, owner, seed, min(request.time, self.max_think_time) / self.speedup)
            requests = rng.choice(conversations)


@dataclass(frozen=True, kw_only=True)
class LogReplay(Replay):
    """Consecutive requests from a random place in the log. They arrive however slow the answers are."""

    duration: float | None = None
    """None plays the whole log."""
    rate: float | None = None
    """The mean requests a second, to which the recorded times are stretched. None keeps their pace."""
    window_rate: float = math.inf
    """A higher `rate` is made up of several stretches of the log, each with content of its own."""
    prefill_load: float | None = None
    """If set, the prefill rate is that at which an endless shared cache would keep workers this busy."""

    def build(self, trace: RequestLog, *, seed: int, workers: int) -> Workload:
        requests = self._kept(trace.requests)
        if not requests:
            raise self._nothing_kept(trace.name)
        rng = random.Random(f"{seed}")
        if self.rate is None:
            duration = self.duration or _span(requests) / self.speedup or 1.0
            windows = [self._at_recorded_pace(requests, duration, rng, seed)]
        else:
            duration = self.duration or len(requests) / min(self.rate, self.window_rate)
            total = max(round(self.rate * duration), 1)
            size = max(round(min(self.rate, self.window_rate) * duration), 1)
            if size > len(requests):
                raise SetupError(
                    f"{trace.name}: it holds {len(requests)} requests, and a run of {duration:g} s needs "
                    f"{size}; lower --rate or --duration, or pass --unscaled"
                )
            windows = [
                self._stretched(requests, min(size, total - done), duration, rng, seed)
                for done in range(0, total, size)
            ]
        engine = self.engine
        if self.prefill_load is not None:
            tokens = sum(_never_seen_tokens(window, engine.block_size) for window in windows)
            engine = replace(engine, prefill_rate=tokens / (workers * duration * self.prefill_load))
        return Workload(
            sessions=lambda: heapq.merge(*windows, key=lambda session: session.start),
            duration=duration,
            warmup=self.warmup,
            seed=seed,
            workers=workers,
            engine=engine,
        )

    def _at_recorded_pace(
        self, requests: list[Recorded], duration: float, rng: random.Random, seed: int
    ) -> list[Session]:
        latest = requests[-1].time - duration * self.speedup
        first = rng.randrange(max(sum(request.time <= latest for request in requests), 1))
        sessions = self._arrivals(requests[first:], 1 / self.speedup, rng, seed)
        return list(itertools.takewhile(lambda session: session.start <= duration + 1e-9, sessions))

    def _stretched(
        self, requests: list[Recorded], count: int, duration: float, rng: random.Random, seed: int
    ) -> list[Session]:
        first = rng.randrange(len(requests) - count + 1)
        window = requests[first : first + count]
        return list(self._arrivals(window, duration / (_span(window) or math.inf), rng, seed))

    def _arrivals(
        self, requests: list[Recorded], scale: float, rng: random.Random, seed: int
    ) -> Iterator[Session]:
        owner = rng.getrandbits(62)
        for request in requests:
            yield Session((request.time - requests[0].time) * scale, [self._turn(request, owner, seed)])


def _span(requests: list[Recorded]) -> float:
    return requests[-1].time - requests[0].time


def _never_seen_tokens(sessions: list[Session], block_size: int) -> int:
    """The tokens that a fleet with one endless cache would have to prefill."""
    seen: set[int] = set()
    total = 0
    for session in sessions:
        for turn in session.turns:
            blocks = turn.prompt.keys()[block_size - 1 :: block_size].tolist()
            hits = min(len(seen.intersection(blocks)), (turn.prompt.length - 1) // block_size)
            total += turn.prompt.length - hits * block_size
            seen.update(blocks)
    return total
