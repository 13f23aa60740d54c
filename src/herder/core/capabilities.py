"""What a worker is and can do. Code outside `engines` asks these, never an engine's name."""

from msgspec import Struct, field

from herder.core.media import MediaSupport
from herder.core.request import ConstraintKind


class Capabilities(Struct, frozen=True, kw_only=True):
    takes_tokens: bool = False
    """Whether the gateway renders, tokenizes and parses for it."""
    dialects: frozenset[str] = frozenset()
    """The client dialects whose bodies it takes as they are."""
    generates: bool = True
    embeds: bool = False
    constraints: frozenset[ConstraintKind] = frozenset()
    prompt_logprobs: bool = False
    cache_events: bool = False
    media: MediaSupport = MediaSupport()
    hosted: bool = False
    """A provider: it takes its API's own parameters and no engine's, and its models are unrelated."""
    any_model: bool = False
    """It cannot list its models, so it is asked for whatever name no other worker has."""
    counts_tokens: bool = False
    """Whether it can be asked how long a conversation's prompt is."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What a worker says of itself."""

    models: tuple[str, ...]
    """The base model first, then further names and LoRA adapters."""
    capabilities: Capabilities
    runtime: str
    """For display only."""
    tokenizer: str | None = None
    """A folder on the worker's machine, or a hub id."""
    context_length: int | None = None
    vocab_size: int | None = None
    block_size: int | None = None
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


class Load(Struct, frozen=True, kw_only=True):
    """One data-parallel rank's report, under the names that `/get_loads` shows."""

    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_waiting_uncached_tokens: int = 0
    num_total_reqs: int = 0
    num_used_tokens: int = 0
    max_total_num_tokens: int = 0
    token_usage: float = 0.0
    gen_throughput: float = 0.0
    cache_hit_rate: float = 0.0
    utilization: float = 0.0
    max_running_requests: int = 0
