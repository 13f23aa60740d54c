"""A worker as the operator describes it, in a flag or in the body of `POST /workers`."""

from typing import Annotated

from msgspec import Meta, Struct, field

from herder.core.handoff import Role
from herder.engines.base import Engine, Target, TensorEngine, TensorOptions
from herder.engines.providers import PROVIDERS, provider_of
from herder.engines.urls import ConnectionMode, parse_worker_url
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


class ModelSpec(Struct, kw_only=True, omit_defaults=True):
    id: str
    aliases: list[str] = field(default_factory=list)
    tool_parser: str | None = None
    reasoning_parser: str | None = None


class WorkerSpec(Struct, kw_only=True):
    url: str
    model_id: str | None = None
    models: list[ModelSpec] = field(default_factory=list)
    worker_type: Role = "regular"
    connection_mode: ConnectionMode | None = None
    runtime_type: str | None = None
    provider: str | None = None
    api_key: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 50
    cost: float = 1.0
    kv_block_size: Count | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    kv_connector: str | None = None
    kv_role: str | None = None
    kv_engine_id: str | None = None
    zmq_handshake_address: Annotated[str, Meta(pattern="^tcp://")] | None = None
    health: HealthSpec = field(default_factory=HealthSpec)
    multimodal_tensor_transport: TransportMode | None = None
    multimodal_shm_min_bytes: Annotated[int, Meta(ge=0)] | None = None

    def target(self, settings: GatewaySettings) -> Target:
        return Target(
            url=parse_worker_url(self.url),
            mode=self.connection_mode,
            runtime=self.runtime_type,
            provider=self.provider_under(settings),
            api_key=self.key_under(settings),
            model=self.model_id or next((model.id for model in self.models), None),
            bootstrap_port=self.bootstrap_port,
            handshake_address=self.zmq_handshake_address,
            labels=self.labels,
        )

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
