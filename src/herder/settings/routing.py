"""The settings of the routing policies."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting

PolicyName = Literal[
    "cache_aware",
    "round_robin",
    "random",
    "passthrough",
    "power_of_two",
    "least_load",
    "prefix_hash",
    "consistent_hashing",
    "manual",
    "bucket",
    "plugin",
]
AssignmentMode = Literal["random", "min_load", "min_group", "delegate"]


@dataclass(frozen=True, kw_only=True)
class RoutingSettings:
    """Routing"""

    policy: PolicyName = setting("cache_aware", "How workers are chosen.")

    block_size: int = setting(16, "Tokens in a KV block, for workers that do not say.", minimum=1)
    max_tree_size: int = setting(
        64 * 2**20, "The most tokens that the prefix index remembers, over all workers.", minimum=1
    )
    routing_history_size: int = setting(
        1000, "Recent decisions that /routing/requests can explain; 0 explains none.", minimum=0
    )
    balance_abs_threshold: int = setting(
        64,
        "cache_aware and bucket pass over a worker whose load is this far above the others', "
        "if it is also past the relative threshold.",
        "--spill-abs-threshold",
        minimum=0,
    )
    balance_rel_threshold: float = setting(
        1.5, "The same, as a multiple of the others' load.", "--spill-rel-threshold", minimum=1
    )
    bucket_adjust_interval_secs: float = setting(
        5, "Seconds between moves of bucket's boundaries.", minimum=0.01
    )

    routing_key_headers: tuple[str, ...] = setting(
        ("x-smg-routing-key",), "Headers that hold the affinity key; the first one present wins."
    )
    routing_key_override: bool = setting(
        False, "Keep each routing key on one worker, under any policy.", "--sticky-sessions"
    )
    assignment_mode: AssignmentMode | None = setting(
        None, "Where a new routing key goes: random under manual, and delegate (the policy) otherwise."
    )
    max_idle_secs: float = setting(
        14400, "Forget a routing key that was unused for this long.", "--sticky-key-idle-secs", minimum=0
    )

    prefix_token_count: int = setting(
        256, "Tokens that prefix_hash hashes; four times as many bytes of text.", minimum=1
    )
    prefix_hash_load_factor: float = setting(
        1.25, "prefix_hash passes over a worker whose load is above this multiple of the mean.", minimum=1
    )
    prefix_hash_balance_abs_threshold: int = setting(
        10, "How far above the mean that load must also be.", minimum=0
    )

    least_load_kv_pressure_weight: float = setting(
        0.15, "Seconds that least_load adds for a half-full KV cache.", minimum=0
    )
    least_load_default_throughput: float = setting(
        2000, "Tokens a second assumed of a worker that reports none.", minimum=0.001
    )
    least_load_mean_prefill_tokens: int = setting(
        1024, "Tokens assumed of a queued request whose size is unknown.", minimum=1
    )
    least_load_max_waiting_requests: int = setting(
        0, "least_load passes over a worker with this many requests waiting; 0 is no limit.", minimum=0
    )
    power_of_two_load_metric: Literal["expected_wait", "requests", "least_requests"] = setting(
        "expected_wait", "What power_of_two compares."
    )

    worker_overload_waiting_requests: int = setting(
        8, "A worker with this many requests waiting is overloaded.", minimum=1
    )
    worker_overload_token_usage: float = setting(
        0.8, "A worker with this share of its KV cache in use is overloaded.", minimum=0.001, maximum=1
    )
    disable_worker_overload_protection: bool = setting(False, "Route to overloaded workers as to any other.")
    worker_overload_shed: bool = setting(False, "Answer 503 when every worker is overloaded.")
