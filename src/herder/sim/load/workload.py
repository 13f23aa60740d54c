"""What to send and when, whichever clock runs it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec import Struct

from herder.core.errors import SetupError
from herder.sim.engine import EngineModel
from herder.sim.load.prompts import Prompt


class Turn(Struct, frozen=True):
    prompt: Prompt
    output_tokens: int
    think: float = 0.0
    """Seconds to wait after the previous answer."""


class Session(Struct, frozen=True):
    """One user, who sends a turn only when the last is answered. An open-loop arrival is a single turn."""

    start: float
    turns: Iterable[Turn]


@dataclass(frozen=True, kw_only=True)
class Workload:
    sessions: Callable[[], Iterable[Session]]
    """In the order of their starts, and the same on each call."""
    duration: float
    """No request starts after this many seconds."""
    warmup: float
    """Requests that start earlier are not scored."""
    seed: int
    workers: int
    engine: EngineModel
    """With `workers`, the simulated fleet that this load is sized for."""

    def __post_init__(self) -> None:
        if not 0 <= self.warmup < self.duration:
            raise SetupError(
                f"a warm-up of {self.warmup:g} s leaves nothing to score in a run of {self.duration:g} s"
            )

    def sim_flags(self) -> list[str]:
        """The arguments with which `herder sim` runs this fleet."""
        engine = self.engine
        values = {
            "--workers": self.workers,
            "--block-size": engine.block_size,
            "--cache-blocks": engine.cache_blocks,
            "--prefill-rate": engine.prefill_rate,
            "--step-ms": engine.step * 1000,
            "--slowdown": engine.slowdown,
            "--prefill-drag": engine.prefill_drag,
            "--warm-up-secs": engine.warm_up,
            "--warm-up-speedup": engine.warm_up_speedup,
        }
        return [f"{flag}={0 if math.isinf(value) else value:.10g}" for flag, value in values.items()]
