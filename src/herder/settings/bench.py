"""The settings of `herder bench`. None leaves a value to the workload."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.routing import RoutingSettings
from herder.settings.schema import setting

WorkloadName = Literal[
    "synthetic", "no_shared_prefixes", "long_outputs", "prefill_slows_decode", "agent", "mooncake"
]

WEEK = 7 * 24 * 3600
MOST_TOKENS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    """Server"""

    url: str | None = setting(None, "An OpenAI-compatible server, such as http://localhost:30000.")
    model: str | None = setting(None, "The model to ask for, if the server has several.")
    api_key: str | None = setting(None, "Sent as a bearer token.")
    api: Literal["chat", "completions"] = setting("chat", "The route to call.")
    ignore_eos: bool = setting(True, "Send `ignore_eos`, so that each answer has its full length.")


@dataclass(frozen=True, kw_only=True)
class WorkloadSettings:
    """Workload"""

    workload: WorkloadName | None = setting(
        None, "The preset that other flags change: by default that of the trace's format, or synthetic."
    )
    trace: str | None = setting(None, "A Mooncake request log, or a file or folder of agent conversations.")
    unscaled: bool = setting(False, "Replay the trace at its recorded size and pace, for a real fleet.")
    seed: int = setting(0, "Picks the requests and their text.", minimum=0, maximum=2**63 - 1)
    workers: int = setting(
        8,
        "Size the preset's load for this many workers; --virtual simulates them.",
        minimum=1,
        maximum=10_000,
    )
    sim_flags: bool = setting(
        False, "Only print the flags of `herder sim` for the fleet that it is sized for."
    )
    drain: float = setting(60, "Seconds to wait for open requests after the run.", minimum=0, maximum=WEEK)


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """Load"""

    duration: float | None = setting(None, "Seconds in which requests start.", minimum=0.01, maximum=WEEK)
    warmup: float | None = setting(None, "The first seconds, which are not scored.", minimum=0)
    concurrency: int | None = setting(
        None, "Users who each wait for an answer before they go on.", minimum=1, maximum=1_000_000
    )
    rate: float | None = setting(
        None, "Arrivals a second, however slow the answers are.", minimum=0.001, maximum=1_000_000
    )


@dataclass(frozen=True, kw_only=True)
class SyntheticSettings:
    """Synthetic workloads"""

    prompt_tokens: int | None = setting(None, "A first prompt's mean length.", minimum=1, maximum=MOST_TOKENS)
    output_tokens: int | None = setting(None, "An answer's mean length.", minimum=1, maximum=MOST_TOKENS)
    length_spread: float | None = setting(
        None, "Lengths vary evenly within this share of their mean.", minimum=0, maximum=1
    )
    shared_prefix: float | None = setting(
        None, "The share of a first prompt that a group has in common.", minimum=0, maximum=1
    )
    prefix_groups: int | None = setting(None, "How many such prefixes there are.", minimum=1, maximum=10**9)
    turns: int | None = setting(None, "Requests in a conversation.", minimum=1, maximum=10_000)
    turn_tokens: int | None = setting(
        None, "What a turn adds to the prompt, beside the last answer.", minimum=0, maximum=MOST_TOKENS
    )
    think_time: float | None = setting(None, "Mean seconds between an answer and the next turn.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """Trace replay"""

    speedup: float | None = setting(None, "Divide recorded times by this.", minimum=0.001)
    max_think_time: float | None = setting(None, "Cap recorded think times, in seconds.", minimum=0)
    prompt_divisor: int | None = setting(
        None, "Divide prompt lengths by this.", minimum=1, maximum=MOST_TOKENS
    )
    output_divisor: int | None = setting(None, "Divide output lengths by this.", minimum=1)
    max_prompt_tokens: int | None = setting(None, "Leave out requests recorded with more.", minimum=1)
    max_output_tokens: int | None = setting(None, "Cap outputs, after dividing.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Results"""

    output: str | None = setting(None, "Save the run to this JSON file.")
    label: str | None = setting(None, "The run's name in tables and plots.")
    compare: tuple[str, ...] = setting((), "Saved runs to show, beside this one or alone.")
    baseline: str | None = setting(
        None, "A saved run of the same load. The exit status is 1 if this is worse."
    )
    tolerance: float = setting(
        0.1, "The share by which a figure may be worse than the baseline's.", minimum=0
    )
    plot: str | None = setting(None, "Draw the runs in this .png, .svg or .pdf file.")


@dataclass(frozen=True, kw_only=True)
class VirtualSettings:
    """Virtual time"""

    virtual: bool = setting(False, "Run the router against simulated workers, with no server and no waiting.")
    kv_events: bool = setting(True, "The workers tell the router what they cache.")
    load_monitor_interval: float = setting(1, "Seconds between their load reports.", minimum=0.01)
    cache_blocks: int | None = setting(None, "The KV blocks of each worker.", minimum=0)
    prefill_rate: float | None = setting(None, "Uncached tokens that each prefills a second.", minimum=0.001)
    step_ms: float | None = setting(None, "A decode step, before the batch slows it.", minimum=0.01)
    slowdown: float | None = setting(None, "The batch size that doubles a step.", minimum=0.001)
    prefill_drag: float | None = setting(
        None, "A step during a prefill takes 1 + N times as long.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class BenchSettings(
    TargetSettings,
    WorkloadSettings,
    LoadSettings,
    SyntheticSettings,
    ReplaySettings,
    ReportSettings,
    VirtualSettings,
    RoutingSettings,
):
    pass
