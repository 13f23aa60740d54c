"""The named workloads. Published figures rest on these numbers: add presets, and leave these as they are."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from herder.core.errors import SetupError
from herder.sim.engine import EngineModel
from herder.sim.load.replay import ConversationReplay, LogReplay
from herder.sim.load.synthetic import Synthetic
from herder.sim.load.traces import Conversations, RequestLog, Trace
from herder.sim.load.workload import Workload

Recipe = ConversationReplay | LogReplay | Synthetic

WORKERS = 8
"""The fleet that the presets are sized for."""
DURATION = 20.0
WARMUP = 4.0

SMALL_ENGINE = EngineModel(
    block_size=16, cache_blocks=1500, prefill_rate=1000, step=0.008, slowdown=16, warm_up=3, warm_up_speedup=6
)
FULL_SIZE_ENGINE = EngineModel(
    block_size=16, cache_blocks=65_536, prefill_rate=20_000, step=0.015, slowdown=64
)

AGENT = ConversationReplay(
    engine=replace(SMALL_ENGINE, cache_blocks=600),
    duration=DURATION,
    warmup=WARMUP,
    concurrency=96,
    max_think_time=60,
    speedup=25,
    prompt_divisor=128,
    max_prompt_tokens=200_000,
    output_divisor=16,
    min_output_tokens=2,
    max_output_tokens=100,
)
MOONCAKE = LogReplay(
    engine=SMALL_ENGINE,
    prefill_load=0.7,
    duration=DURATION,
    warmup=WARMUP,
    rate=100,
    window_rate=100,
    prompt_divisor=32,
    output_divisor=16,
    min_output_tokens=2,
    max_output_tokens=100,
)
UNSCALED_AGENT = ConversationReplay(engine=FULL_SIZE_ENGINE, duration=600, concurrency=32, max_think_time=60)
UNSCALED_MOONCAKE = LogReplay(engine=FULL_SIZE_ENGINE)

SYNTHETIC = Synthetic(
    engine=SMALL_ENGINE, duration=DURATION, warmup=WARMUP, concurrency=16, prompt_tokens=256, output_tokens=64
)
NO_SHARED_PREFIXES = replace(SYNTHETIC, rate=40, prompt_tokens=140, output_tokens=25, length_spread=0.9)
LONG_OUTPUTS = replace(
    SYNTHETIC,
    rate=25,
    prompt_tokens=400,
    output_tokens=200,
    length_spread=0.9,
    shared_prefix=0.8,
    prefix_groups=4,
)
PREFILL_SLOWS_DECODE = replace(
    SYNTHETIC,
    engine=replace(SMALL_ENGINE, prefill_drag=2),
    rate=10,
    prompt_tokens=300,
    output_tokens=25,
    length_spread=0.9,
    shared_prefix=0.5,
    prefix_groups=16,
    turns=3,
    think_time=0.5,
)

PRESETS: Mapping[str, Recipe] = MappingProxyType(
    {
        "agent": AGENT,
        "mooncake": MOONCAKE,
        "synthetic": SYNTHETIC,
        "no_shared_prefixes": NO_SHARED_PREFIXES,
        "long_outputs": LONG_OUTPUTS,
        "prefill_slows_decode": PREFILL_SLOWS_DECODE,
    }
)


def preset(name: str, trace: Trace | None = None, *, seed: int = 0, workers: int = WORKERS) -> Workload:
    return build(sized_for(PRESETS[name], workers), trace, seed=seed, workers=workers)


def sized_for(recipe: Recipe, workers: int) -> Recipe:
    """Gives each of `workers` the load that each of `WORKERS` gets."""
    factor = workers / WORKERS
    if not isinstance(recipe, LogReplay):
        recipe = replace(recipe, concurrency=max(round(recipe.concurrency * factor), 1))
    if not isinstance(recipe, ConversationReplay) and recipe.rate is not None:
        recipe = replace(recipe, rate=recipe.rate * factor)
    return recipe


def build(recipe: Recipe, trace: Trace | None, *, seed: int, workers: int) -> Workload:
    if isinstance(recipe, Synthetic):
        if trace is not None:
            raise SetupError("a synthetic workload takes no trace")
        return recipe.build(seed=seed, workers=workers)
    if isinstance(recipe, LogReplay):
        if not isinstance(trace, RequestLog):
            raise SetupError("this workload needs a trace that is a request log in Mooncake's format")
        return recipe.build(trace, seed=seed, workers=workers)
    if not isinstance(trace, Conversations):
        raise SetupError("this workload needs a trace of agent conversations")
    return recipe.build(trace, seed=seed, workers=workers)
