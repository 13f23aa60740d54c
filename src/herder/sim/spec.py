"""What a simulated worker is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from herder.core.media import MediaSupport
from herder.settings.transport import TransportSettings
from herder.sim.engine import EngineModel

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

    # gRPC only.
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
    runtime: Literal["vllm", "sglang"] = "vllm"
    """The owner named in `/v1/models`. vLLM reports its load in `/metrics`, SGLang in `/v1/loads`."""
    loras: Sequence[str] = ()
    api_key: str | None = None

    @property
    def media(self) -> MediaSupport:
        if isinstance(self.vision, MediaSupport):
            return self.vision
        return VISION if self.vision else MediaSupport()
