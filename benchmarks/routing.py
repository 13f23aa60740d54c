"""How well requests are placed: beside SMG in real time, and beside other policies in virtual time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.case import Figure, Invalid, Options
from benchmarks.processes import MODEL, engine_flags, gateway, workers
from herder.core.errors import SetupError
from herder.settings.routing import PolicyName, RoutingSettings
from herder.sim.load import presets
from herder.sim.load.endpoint import Endpoint
from herder.sim.load.live import drive
from herder.sim.load.stats import Summary
from herder.sim.load.traces import Trace, read_trace
from herder.sim.load.virtual import simulate
from herder.sim.load.workload import Workload

FIRST_SEED = 101
"""The policy's constants were fitted on seeds 0 to 9. These seeds must never be used for that."""
TRACES = {"agent": "agent", "mooncake": "mooncake_conversation_trace.jsonl.gz"}
FURTHER_WORKLOADS = ("no_shared_prefixes", "long_outputs", "prefill_slows_decode")
FLAGS = {"herder": (), "smg": ("--load-monitor-interval", "1", "--worker-warmup-secs", "0")}
LARGE_FLEET = 500
LARGE_FLEET_SECONDS = 10


class Figures:
    """The rows of one workload."""

    def __init__(self, workload: str, baseline: str, ratios: Sequence[float] | None = None) -> None:
        mean, p99, latency = ratios or (None, None, None)
        self.rows = [
            Figure(f"{workload}: mean time to first token", "ms", max_ratio=mean, baseline=baseline),
            Figure(f"{workload}: p99 time to first token", "ms", max_ratio=p99, baseline=baseline),
            Figure(f"{workload}: mean whole request", "ms", max_ratio=latency, baseline=baseline),
            Figure(
                f"{workload}: hit rate", "%", min_ratio=1 if baseline == "smg" else None, baseline=baseline
            ),
        ]

    def add(self, column: str, summary: Summary) -> None:
        # An unanswered request counts with the time that it has waited, but a failed one would flatter.
        if summary.failed > summary.unanswered or not summary.ttft_ms or not summary.latency_ms:
            raise Invalid(
                f"{summary.failed} of {column}'s {summary.requests} requests failed: {summary.errors}"
            )
        ttft, hits = summary.ttft_ms, 100 * (summary.hit_rate or 0)
        for row, value in zip(self.rows, (ttft.mean, ttft.p99, summary.latency_ms.mean, hits), strict=True):
            row.add(column, value)


@cache
def trace_of(workload: str) -> Trace | None:
    if workload not in TRACES:
        return None
    data = Path(os.environ.get("HERDER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (path := data / "traces" / TRACES[workload]).exists():
        raise SetupError(f"there is no trace at {path}; set HERDER_TEST_DATA to the folder that has traces/")
    return read_trace(path)


async def replay(workload: Workload, name: str) -> Summary:
    """Each run has workers and a gateway of its own, so that none finds a warm cache."""
    flags = ("--workers", str(workload.workers), "--protocol", "grpc", *engine_flags(workload.engine))
    async with workers(*flags) as fleet, gateway(name, fleet.urls, *FLAGS[name]) as target:

        async def subscribed() -> bool:
            return all(worker["kv_subscribers"] for worker in await fleet.stats())

        await target.process.until(subscribed)
        await fleet.control("warm-up")
        # A chat template would add tokens that the workload does not have.
        return await drive(workload, Endpoint(target.url, "completions", MODEL))


async def beside_smg(options: Options) -> list[Figure]:
    """The agent and Mooncake traces on 8 simulated gRPC workers, through each gateway."""
    rows = []
    for name in TRACES:
        figures = Figures(name, "smg", ratios=(0.5, 0.7, 0.75))
        for number, target in options.turns():
            figures.add(
                target, await replay(presets.preset(name, trace_of(name), seed=FIRST_SEED + number), target)
            )
        rows += figures.rows
    return rows


def _simulated(
    name: str,
    workloads: Sequence[Workload],
    rivals: Sequence[PolicyName],
    ratios: Sequence[float] | None = None,
) -> list[Figure]:
    figures = Figures(name, rivals[0], ratios)
    columns: Mapping[str, PolicyName] = {"herder": "cache_aware", **{rival: rival for rival in rivals}}
    for workload in workloads:
        for column, policy in columns.items():
            figures.add(column, simulate(workload, RoutingSettings(policy=policy)))
    return figures.rows


def _seeded(name: str, options: Options) -> list[Workload]:
    return [
        presets.preset(name, trace_of(name), seed=FIRST_SEED + number) for number in range(options.rounds)
    ]


async def further_workloads(options: Options) -> list[Figure]:
    """cache_aware beside least_load where the cache matters less, in virtual time."""
    return [
        row
        for name in FURTHER_WORKLOADS
        for row in _simulated(name, _seeded(name, options), ["least_load"], ratios=(1, 1, 1))
    ]


async def large_fleet(options: Options) -> list[Figure]:
    """Both traces in virtual time: on 8 workers, and with one seed on 500."""
    rows = []
    for name in TRACES:
        rows += _simulated(f"{name}, {presets.WORKERS} workers", _seeded(name, options), ["least_load"])
        recipe = replace(presets.sized_for(presets.PRESETS[name], LARGE_FLEET), duration=LARGE_FLEET_SECONDS)
        workload = presets.build(recipe, trace_of(name), seed=FIRST_SEED, workers=LARGE_FLEET)
        rows += _simulated(f"{name}, {LARGE_FLEET} workers", [workload], ["least_load"])
    return rows


CASES = {"routing-traces": beside_smg, "routing-workloads": further_workloads, "routing-scale": large_fleet}
