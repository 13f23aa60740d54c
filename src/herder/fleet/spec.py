"""A worker as the operator describes it, in a flag or in the body of `POST /workers`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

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
    api_key: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 50
    cost: float = 1.0
    kv_block_size: Count | None = None
    health: HealthSpec = field(default_factory=HealthSpec)
