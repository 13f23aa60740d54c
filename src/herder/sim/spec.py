"""What a simulated worker is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from herder.core.handoff import Role
from herder.core.media import MediaSupport
from herder.settings.transport import TransportSettings
from herder.sim.engine import EngineModel
from herder.sim.fabric import Fabric

Runtime = Literal["vllm", "sglang", "tokenspeed", "trtllm", "mlx"]
Task = Literal["rerank", "classify", "transcribe", "realtime"]

VLLM_VERSION = "0.32.0"
VISION = MediaSupport(modalities=frozenset({"image", "video"}))


@dataclass(frozen=True, kw_only=True)
class SimSpec:
    model: str = "sim"
    host: str = "127.0.0.1"
    port: int = 0
    engine: EngineModel = field(default_factory=EngineModel)
    context_length: int = 32768
    tokenizer: Path | str | None = None
    """A folder with `tokenizer.json`; by default the simulator's own tokenizer."""
    chat_template: str | None = None
    """Jinja source that replaces the tokenizer's template."""
    embedding_model: bool = False
    """Any worker embeds; this one does nothing else, and says so."""
    tls: tuple[Path | str, Path | str] | None = None
    """The PEM files of the certificate chain and of its key."""
    kept_calls: int = 10_000
    runtime: Runtime = "vllm"
    """The engine that it poses as."""
    version: str = VLLM_VERSION
    """vLLM's. Over ZMQ it decides the layout of messages."""
    ranks: int = 1
    """Data-parallel ranks, each with an engine and a cache of its own."""
    max_running: int | None = None
    """Each rank's window; short for the same field of `engine`."""

    profiler: bool = False
    """Whether it has the profiling calls. It only notes them, in `SimWorker.profiling`."""

    # Handoffs.
    role: Role = "regular"
    fabric: Fabric | None = None
    """Shared by the workers that can reach each other. Without one, a worker reaches no other."""
    kv_connector: str | None = None
    """vLLM's: `NixlConnector`, the default with a role, or `MooncakeConnector`. Any other moves nothing."""
    pairing_protocol: str | None = None
    bootstrap_port: int = 8998
    """Requests must name it, but nothing listens on it."""

    # ZMQ only.
    ipc_path: str | None = None
    handshake_address: str | None = None

    # gRPC only.
    server_args: Mapping[str, Any] = field(default_factory=dict)
    """Flags of SGLang or TokenSpeed that differ from the usual. Some change what it does."""
    kv_events: bool = False
    pushes_load: bool = True
    """Whether the KV event stream also carries the load, as the real servicer's does."""
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    tokenizer_path: str | None = None
    """Reported in place of the real folder, as by a worker on another machine."""
    vision: bool | MediaSupport = False
    """True takes any number of images and clips, in float32. Each call's `media` holds what came."""
    transport: TransportSettings = field(default_factory=TransportSettings)
    """With `rdma`, it is vLLM with Herder's plugin."""
    shm_namespace_id: str | None = None
    """Reported in place of the real one, as by a worker on another machine."""

    # HTTP only.
    tasks: Sequence[Task] = ()
    """What its model can do besides generating and embedding. It lacks the routes of the others."""
    loras: Sequence[str] = ()
    api_key: str | None = None

    def __post_init__(self) -> None:
        if self.max_running is not None:
            object.__setattr__(self, "engine", replace(self.engine, max_running=self.max_running))

    @property
    def connector(self) -> str | None:
        if self.runtime != "vllm":
            return None
        return self.kv_connector or (None if self.role == "regular" else "NixlConnector")

    @property
    def media(self) -> MediaSupport:
        if isinstance(self.vision, MediaSupport):
            return self.vision
        return VISION if self.vision else MediaSupport()
