"""What a worker is and can do. Code outside `engines` asks these, never an engine's name."""

from typing import Literal

from msgspec import Struct, field

from herder.core.handoff import HandoffSupport, KvFacts
from herder.core.media import MediaSupport, Modality
from herder.core.request import ConstraintKind

SamplingFeature = Literal[
    "temperature",
    "seed",
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "min_p",
    "min_tokens",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "ignore_eos",
]


class Capabilities(Struct, frozen=True, kw_only=True):
    takes_tokens: bool = False
    """Whether the gateway renders, tokenizes and parses for it."""
    takes_jobs: bool = False
    """It takes text, but can be given token ids when its partner in a handoff takes nothing else."""
    dialects: frozenset[str] = frozenset()
    """The client dialects whose bodies it takes as they are."""
    generates: bool = True
    embeds: bool = False
    constraints: frozenset[ConstraintKind] = frozenset()
    prompt_logprobs: bool = False
    filtered_logprobs: bool = False
    searches_beams: bool = False
    lacks: frozenset[SamplingFeature] = frozenset()
    """What a job may not ask of it."""
    cache_events: bool = False
    flushes: bool = True
    media: MediaSupport = MediaSupport()
    handoff: HandoffSupport | None = None
    encodes: frozenset[Modality] = frozenset()
    """What it can encode for a prefill worker of its `handoff` family."""
    takes_embeddings: bool = False
    """Whether an encoder can stand in for its own."""
    pins_ranks: bool = False
    """Whether a request can name one of its data-parallel ranks."""
    hosted: bool = False
    """A provider: it takes its API's own parameters and no engine's, and its models are unrelated."""
    any_model: bool = False
    """It cannot list its models, so it is asked for whatever name no other worker has."""
    returns_token_ids: bool = False
    """Whether its completions can hold the ids of the prompt and of the answer."""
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
    ranks: int = 1
    max_running: int | None = None
    """The most requests that one rank runs at once."""
    kv: KvFacts = KvFacts()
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
