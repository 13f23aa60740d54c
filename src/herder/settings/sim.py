"""The settings of `herder sim`."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting
from herder.settings.transport import TransportSettings


@dataclass(frozen=True, kw_only=True)
class SimListenSettings:
    """Workers"""

    workers: int = setting(1, "Workers to run.", minimum=1, maximum=4096)
    protocol: Literal["grpc", "http", "zmq"] = setting("grpc", "How the gateway reaches them.")
    host: str = setting("127.0.0.1", "Address to listen on.")
    base_port: int = setting(
        0, "Port of the first worker; the others follow it. 0 picks free ones.", minimum=0, maximum=65535
    )
    control_port: int | None = setting(
        None, "Serve statistics and controls on this port; 0 picks a free one.", minimum=0, maximum=65535
    )
    tls_cert_path: str | None = setting(None, "Serve TLS with this certificate chain (PEM).")
    tls_key_path: str | None = setting(None, "Private key of that certificate.")
    kv_events: bool = setting(True, "Publish KV events (gRPC).")
    push_load: bool = setting(True, "Send the load along with KV events (gRPC).")
    runtime: Literal["vllm", "sglang", "tokenspeed", "trtllm", "mlx"] = setting(
        "vllm", "The engine that they pose as. HTTP has the first two, and ZMQ the first and the third."
    )
    roles: tuple[Literal["regular", "prefill", "decode", "encode"], ...] = setting(
        (), "The workers take these roles in turn, and can hand over to each other."
    )
    ranks: int = setting(1, "Data-parallel ranks of each worker.", minimum=1, maximum=64)
    api_key: str | None = setting(None, "Required of callers (HTTP).")


@dataclass(frozen=True, kw_only=True)
class SimModelSettings:
    """Model"""

    served_model_name: str = setting("sim", "The model's name.", "--model")
    loras: tuple[str, ...] = setting((), "LoRA adapters to list (HTTP).")
    tokenizer_path: str | None = setting(None, "A folder with tokenizer.json; by default a generated one.")
    chat_template: str | None = setting(None, "A Jinja file to use in place of the tokenizer's template.")
    context_length: int = setting(
        262_144, "The most tokens in a prompt and its answer.", minimum=2, maximum=2**24
    )
    vision: bool = setting(False, "Take images and video (gRPC); the tokenizer's folder names the family.")
    encoder_dtype: Literal["float32", "bfloat16", "float16", "uint8"] = setting(
        "float32", "The type of pixels that it asks for; `uint8` is not normalized."
    )
    say: str | None = setting(None, "Answer every request with this, not with words drawn from its prompt.")


@dataclass(frozen=True, kw_only=True)
class SimEngineSettings:
    """Cache and speed"""

    block_size: int = setting(16, "Tokens in a cache block.", minimum=1, maximum=2**16)
    cache_blocks: int = setting(4096, "Blocks in each worker's cache.", minimum=0, maximum=2**24)
    wait_for_blocks: bool = setting(False, "Queue a prompt while running requests pin the blocks it needs.")
    max_running: int | None = setting(None, "Requests that a worker runs at once.", minimum=1, maximum=2**24)
    prefill_rate: float = setting(20_000, "Uncached prompt tokens a second; 0 is instant.", minimum=0)
    step_ms: float = setting(15, "A decode step, before any slowdown.", minimum=0)
    slowdown: float = setting(64, "The batch size at which a step takes twice as long; 0 is none.", minimum=0)
    prefill_drag: float = setting(0, "A step during a prefill is longer by this share.", minimum=0)
    warm_up_secs: float = setting(0, "Prefill is faster for this long, to fill the caches.", minimum=0)
    warm_up_speedup: float = setting(6, "How many times faster.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class SimFaultSettings:
    """Faults"""

    error_rate: float = setting(0, "Share of requests that are refused.", minimum=0, maximum=1)
    error_status: int = setting(
        500, "Their HTTP status; gRPC sends its counterpart.", minimum=400, maximum=599
    )
    die_rate: float = setting(0, "Share of requests whose connection is cut.", minimum=0, maximum=1)
    end_rate: float = setting(0, "Share of requests that end with no finish reason.", minimum=0, maximum=1)
    fault_after: int = setting(3, "Tokens sent before such a cut or end.", minimum=0)
    first_token_delay_ms: float = setting(0, "Withhold each first token for this long.", minimum=0)
    seed: int = setting(0, "Decides which requests fail.")


@dataclass(frozen=True, kw_only=True)
class SimSettings(
    SimListenSettings, SimModelSettings, SimEngineSettings, SimFaultSettings, TransportSettings
):
    pass
