"""Workloads made from a few numbers."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from herder.sim.engine import EngineModel
from herder.sim.load.prompts import Blocks, Prompt
from herder.sim.load.workload import Session, Turn, Workload


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    engine: EngineModel
    duration: float
    warmup: float = 0.0
    rate: float | None = None
    """Conversations that start each second, as a Poisson process. None keeps `concurrency` of them going."""
    concurrency: int = 1
    prompt_tokens: int
    output_tokens: int
    length_spread: float = 0.0
    """Lengths are drawn evenly from within this share of their mean. Shared prefixes do not vary."""
    shared_prefix: float = 0.0
    """The share of `prompt_tokens` that the conversations of a group have in common."""
    prefix_groups: int = 1
    turns: int = 1
    turn_tokens: int = 32
    """What each further turn adds to the prompt, beside the length of the last answer."""
    think_time: float = 0.0
    """The mean of the exponential wait between two turns."""

    def build(self, *, seed: int, workers: int) -> Workload:
        def arrivals() -> Iterator[Session]:
            assert self.rate is not None
            rng = random.Random(f"{seed}")
            start = 0.0
            while (start := start + rng.expovariate(self.rate)) < self.duration:
                yield Session(start, list(self._conversation(rng, seed)))

        def user(rng: random.Random) -> Iterator[Turn]:
            while True:
                yield from self._conversation(rng, seed)

        def users() -> Iterator[Session]:
            for number in range(self.concurrency):
                yield Session(0.0, user(random.Random(f"{seed}/{number}")))

        return Workload(
            sessions=users if self.rate is None else arrivals,
            duration=self.duration,
            warmup=self.warmup,
            seed=seed,
            workers=workers,
            engine=self.engine,
        )

    def _conversation(self, rng: random.Random, seed: int) -> Iterator[Turn]:
        def around(mean: int) -> int:
            return round(mean * (1 + rng.uniform(-self.length_spread, self.length_spread)))

        prefix = round(self.prompt_tokens * self.shared_prefix)
        shared = 1 if prefix else 0
        blocks = Blocks(np.zeros(shared, np.uint64), prefix or 1, shared, rng.randrange(self.prefix_groups))
        owner = rng.getrandbits(62)
        length = max(prefix + around(self.prompt_tokens - prefix), 1)
        think = 0.0
        for _ in range(self.turns):
            output = max(around(self.output_tokens), 1)
            yield Turn(Prompt(blocks, length, owner=owner, seed=seed), output, think)
            length += output + around(self.turn_tokens)
            think = self.think_time * rng.expovariate(1)
