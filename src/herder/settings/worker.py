"""The built-in engine's settings."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.gateway import LogSettings
from herder.settings.schema import setting
from herder.settings.transport import TransportSettings


@dataclass(frozen=True, kw_only=True)
class HandoffSettings:
    """Built-in engine: handoffs"""

    handoff_transport: Literal["auto", "nixl", "plain"] = setting(
        "auto", "How KV and embeddings move between workers; auto is NIXL where it works, else plain gRPC."
    )
    handoff_ttl_secs: float | None = setting(
        None, "How long an unclaimed handoff is kept; 30 for KV and 600 for embeddings by default.", minimum=0
    )
    max_handoffs: int = setting(1024, "Unclaimed handoffs; past this, the oldest expires.", minimum=1)
    handoff_timeout_secs: float = setting(60, "The longest that a pull may take.", minimum=0.01)
    encoder_flush_ms: float = setting(5, "How long an encoder waits to fill a batch.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class EngineSettings(HandoffSettings, TransportSettings):
    """Built-in engine"""

    served_model_name: str | None = setting(None, "The name that clients ask for; MODEL by default.")
    revision: str | None = setting(None, "Branch, tag or commit of a model on the hub.")
    device: str = setting("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Type of weights and KV cache; auto is float32 on a CPU and the checkpoint's on a GPU."
    )
    quantization: Literal["fp8"] | None = setting(
        None, "Convert the layers' weights to 8-bit floats, with a scale for each channel, as they load."
    )
    expert_parallel_size: int = setting(
        1, "Ranks that share a mixture's experts, each a process with its own GPU.", minimum=1, maximum=64
    )
    moe_strategy: Literal["allgather", "alltoall"] = setting(
        "allgather", "Whether every rank gets every token, or only those that chose its experts."
    )
    kernels: Literal["torch", "triton"] = setting(
        "torch", "triton needs a GPU, or TRITON_INTERPRET=1; its speed has not been measured."
    )
    threads: int | None = setting(
        None, "CPU threads for the model, in each rank; PyTorch's choice, shared out, by default.", minimum=1
    )
    max_model_len: int | None = setting(
        None, "Context length; by default the model's, or as much as the KV cache holds.", minimum=2
    )
    max_num_seqs: int = setting(64, "Sequences that run at once.", minimum=1)
    max_num_batched_tokens: int | None = setting(
        None, "Tokens in one step; 512 on a CPU and 4096 on a GPU by default.", minimum=1
    )
    max_num_queued_reqs: int = setting(
        1024, "Sequences running or waiting; further requests are refused as busy.", minimum=1
    )
    max_logprobs: int = setting(20, "The most alternatives that a request may ask for a token.", minimum=0)
    kv_block_size: int = setting(16, "Tokens in a block of the KV cache.", minimum=1)
    kv_cache_memory_bytes: int | None = setting(
        None, "Size of the KV cache; by default 2 GiB on a CPU, and what is left on a GPU.", minimum=1
    )
    gpu_memory_utilization: float = setting(
        0.85, "Share of the GPU that weights and KV cache may fill.", minimum=0.01, maximum=1
    )
    num_gpu_blocks_override: int | None = setting(
        None, "Size of the KV cache in blocks, on any device.", minimum=1
    )
    no_enable_prefix_caching: bool = setting(False, "Compute every prompt in full.")
    mm_embedding_cache_bytes: int = setting(
        256 * 2**20, "Memory that keeps the embeddings of images and clips; 0 keeps none.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class WorkerListenSettings:
    """Listening"""

    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(50051, "Port to listen on; 0 picks a free one.", minimum=0, maximum=65535)
    shutdown_timeout: float = setting(0, "Seconds that SIGTERM waits for open requests.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class RoleSettings:
    """Role"""

    role: Literal["regular", "prefill", "decode", "encode"] = setting(
        "regular", "Its part in a split deployment. Prefill and decode workers take whole requests too."
    )
    handoff_host: str | None = setting(
        None, "The IP address at which other workers reach it; by default, the one that faces the gateway."
    )
    handoff_peers: tuple[str, ...] = setting(
        (), "Networks that it may pull from, such as 10.0.0.0/8; only loopback if it listens there."
    )


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(WorkerListenSettings, RoleSettings, EngineSettings, LogSettings):
    pass
