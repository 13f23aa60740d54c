"""From the flags of `herder bench` to the workload that they ask for."""

from dataclasses import dataclass, fields, replace
from typing import Any

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.settings.bench import BenchSettings, LoadSettings, ReplaySettings, SyntheticSettings
from herder.settings.schema import flag_of
from herder.sim.load import presets
from herder.sim.load.presets import Recipe
from herder.sim.load.replay import LogReplay
from herder.sim.load.synthetic import Synthetic
from herder.sim.load.traces import Conversations, Trace, read_trace
from herder.sim.load.workload import Workload


@dataclass(frozen=True)
class Choice:
    name: str
    recipe: Recipe
    workload: Workload


def choose(settings: BenchSettings) -> Choice:
    trace = None if settings.trace is None else read_trace(user_path(settings.trace))
    name, recipe = _starting_point(settings, trace)
    recipe = _with_engine(_with_flags(presets.sized_for(recipe, settings.workers), name, settings), settings)
    return Choice(name, recipe, presets.build(recipe, trace, seed=settings.seed, workers=settings.workers))


def _starting_point(settings: BenchSettings, trace: Trace | None) -> tuple[str, Recipe]:
    if trace is None:
        name = settings.workload or "synthetic"
        if settings.unscaled or not isinstance(presets.PRESETS[name], Synthetic):
            raise SetupError(f"{'--unscaled' if settings.unscaled else f'--workload {name}'} needs --trace")
        return name, presets.PRESETS[name]
    name = "agent" if isinstance(trace, Conversations) else "mooncake"
    if settings.workload not in (None, name):
        raise SetupError(f"{trace.name} is a trace for --workload {name}, not {settings.workload}")
    if settings.unscaled:
        return f"{name} (unscaled)", presets.UNSCALED_AGENT if name == "agent" else presets.UNSCALED_MOONCAKE
    return name, presets.PRESETS[name]


def _with_flags(recipe: Recipe, name: str, settings: BenchSettings) -> Recipe:
    """Each of these flags sets the recipe's field of the same name."""
    given: dict[str, Any] = {
        field.name: value
        for section in (LoadSettings, ReplaySettings, SyntheticSettings)
        for field in fields(section)
        if (value := getattr(settings, field.name)) is not None
    }
    for flag in given.keys() - {field.name for field in fields(recipe)}:
        raise SetupError(f"{flag_of(flag)} does not apply to the workload {name}")
    for rival in ("concurrency", "speedup"):
        if rival in given and "rate" in given:
            raise SetupError(f"give --rate or {flag_of(rival)}, not both")
        if rival in given and hasattr(recipe, "rate"):
            given["rate"] = None
    if "duration" in given and recipe.duration is not None:
        given.setdefault("warmup", min(recipe.warmup, recipe.warmup * given["duration"] / recipe.duration))
    return replace(recipe, **given)


def _with_engine(recipe: Recipe, settings: BenchSettings) -> Recipe:
    given: dict[str, Any] = {
        "block_size": settings.block_size,
        "cache_blocks": settings.cache_blocks,
        "prefill_rate": settings.prefill_rate,
        "step": None if settings.step_ms is None else settings.step_ms / 1000,
        "slowdown": settings.slowdown,
        "prefill_drag": settings.prefill_drag,
    }
    if isinstance(recipe, LogReplay) and settings.prefill_rate is not None:
        recipe = replace(recipe, prefill_load=None)
    changes = {name: value for name, value in given.items() if value is not None}
    return replace(recipe, engine=replace(recipe.engine, **changes))
