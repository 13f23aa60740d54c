"""A worker as the operator describes it, in a flag or in the body of `POST /workers`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from herder.engines.base import Engine, TensorEngine, TensorOptions
from herder.engines.providers import PROVIDERS, provider_of
from herder.engines.urls import parse_worker_url
from herder.settings.gateway import GatewaySettings
from herder.settings.transport import TransportMode

Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]


class HealthSpec(Struct, kw_only=True, omit_defaults=True):
    """None leaves a value to the gateway's settings."""

    timeout_secs: Seconds | None = None
    check_interval_secs: Seconds | None = None
    success_threshold: Count | None = None
    failure_threshold: Count | None = None
    disable_health_check: bool | None = None
    drain_settle_secs: Annotated[float, Meta(ge=0)] | None = None


class ModelSpec(Struct, kw_only=True):
    id: str
    aliases: list[str] = field(default_factory=list)


class WorkerSpec(Struct, kw_only=True):
    url: str
    model_id: str | None = None
    models: list[ModelSpec] = field(default_factory=list)
    worker_type: Literal["regular"] = "regular"
    connection_mode: Literal["http", "grpc"] | None = None
    runtime_type: str | None = None
    provider: str | None = None
    api_key: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 50
    cost: float = 1.0
    kv_block_size: Count | None = None
    health: HealthSpec = field(default_factory=HealthSpec)
    multimodal_tensor_transport: TransportMode | None = None
    multimodal_shm_min_bytes: Annotated[int, Meta(ge=0)] | None = None

    def configure(self, engine: Engine, settings: GatewaySettings) -> None:
        engine.api_key = self.key_under(settings)
        if isinstance(engine, TensorEngine):
            pulls = self.labels.get("supports_rdma_pull")
            engine.tensor_options = TensorOptions(
                mode=self.multimodal_tensor_transport,
                shm_min_bytes=self.multimodal_shm_min_bytes,
                pulls=None if pulls is None else pulls.strip().lower() in ("true", "1", "yes", "on"),
            )

    def provider_under(self, settings: GatewaySettings) -> str | None:
        return provider_of(parse_worker_url(self.url), self.provider, self.runtime_type, settings.backend)

    def key_under(self, settings: GatewaySettings) -> str | None:
        """A key from a flag goes only to a provider that was named beside it."""
        if self.api_key or not self.provider_under(settings):
            return self.api_key or settings.api_key
        if parse_worker_url(self.url) not in map(parse_worker_url, settings.worker_urls):
            return None
        # With `--backend`, SMG's `--api-key` is the provider's.
        return settings.provider_api_key or (settings.api_key if settings.backend in PROVIDERS else None)
