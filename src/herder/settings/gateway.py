"""The gateway's settings. Each class is one section of `--help`, titled by its docstring."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.access import AccessSettings, ExtensionSettings, TenantSettings
from herder.settings.discovery import DiscoverySettings
from herder.settings.mcp import McpSettings
from herder.settings.media import MediaSettings
from herder.settings.python_values import checked
from herder.settings.routing import RoutingSettings
from herder.settings.scaling import ScalingSettings
from herder.settings.schema import setting, settings_of
from herder.settings.split import SplitSettings
from herder.settings.storage import StorageSettings
from herder.settings.transport import SenderSettings


@dataclass(frozen=True, kw_only=True)
class ListenSettings:
    """Listening"""

    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(30000, "Port to listen on; 0 picks a free one.", minimum=0, maximum=65535)
    health_check_port: int | None = setting(
        None, "A further port that serves only the health routes.", minimum=0, maximum=65535
    )
    prometheus_host: str = setting("127.0.0.1", "Address of the metrics listener.")
    prometheus_port: int = setting(29000, "Port that serves /metrics.", minimum=0, maximum=65535)
    prometheus_duration_buckets: tuple[float, ...] = setting((), "Histogram buckets, in seconds.")


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    """Workers"""

    worker_urls: tuple[str, ...] = setting(
        (), "http(s)://, grpc(s)://, ipc:// for ZMQ, or host:port to try HTTP and gRPC."
    )
    backend: Literal["sglang", "vllm", "tokenspeed", "openai", "anthropic"] | None = setting(
        None, "The engine or provider behind workers that do not name theirs."
    )
    dp_aware: bool = setting(False, "Route to each data-parallel rank as a worker of its own, URL@RANK.")
    zmq_engine_count: int = setting(
        1, "Data-parallel engines that share each ipc:// worker's sockets.", minimum=1, maximum=1024
    )
    provider_api_key: str | None = setting(None, "Sent to the providers among `--worker-urls`.")
    model_alias: tuple[str, ...] = setting((), "ALIAS=MODEL: a further name for a served model.")
    worker_startup_timeout_secs: float = setting(
        1800, "A worker that has not answered by then is shown as failed, and still probed.", minimum=0
    )
    log_worker_addresses: bool = setting(False, "Logs name a worker by its URL, and not by its id.")
    load_monitor_interval: float = setting(10, "Seconds between polls of each worker's load.", minimum=0.01)
    disable_load_monitoring: bool = setting(False, "Do not poll loads.")
    upstream_pool_idle_timeout_secs: float = setting(
        3, "Close idle connections to HTTP workers after this long; 0 keeps them.", minimum=0
    )
    ca_cert_paths: tuple[str, ...] = setting((), "Further certificate authorities to trust for workers.")
    client_cert_path: str | None = setting(None, "Certificate to show to workers (mutual TLS).")
    client_key_path: str | None = setting(None, "Private key of that certificate.")


@dataclass(frozen=True, kw_only=True)
class HealthSettings:
    """Health and circuit breakers"""

    health_check_interval_secs: float = setting(
        60, "Seconds between checks of a healthy worker.", minimum=0.01
    )
    health_check_timeout_secs: float = setting(5, "Seconds that one check may take.", minimum=0.01)
    health_failure_threshold: int = setting(3, "Failed checks in a row that take a worker out.", minimum=1)
    health_success_threshold: int = setting(2, "Passed checks in a row that bring it back.", minimum=1)
    health_check_endpoint: str = setting("/health", "The path that is checked on HTTP workers.")
    disable_health_check: bool = setting(False, "Do not check healthy workers on a timer.")
    remove_unhealthy_workers: bool = setting(
        False, "Remove a worker that fails its checks.", "--worker-auto-recovery"
    )
    worker_stall_secs: float = setting(
        2, "Check a worker that holds requests and has sent nothing for this long.", minimum=0.01
    )
    cb_failure_threshold: int = setting(10, "Failed requests in a row that open a breaker.", minimum=1)
    cb_success_threshold: int = setting(3, "Good requests that close a half-open breaker.", minimum=1)
    cb_timeout_duration_secs: float = setting(
        60, "The longest that a breaker stays open while its worker passes checks.", minimum=0.01
    )
    cb_window_duration_secs: float = setting(120, "Failures older than this are forgotten.", minimum=0.01)
    disable_circuit_breaker: bool = setting(False, "Never open a breaker.")


@dataclass(frozen=True, kw_only=True)
class ParserSettings:
    """Tool calls, reasoning and system messages"""

    tool_call_parser: str | None = setting(
        None, "The format of every model's tool calls; by default each template is probed for its own."
    )
    reasoning_parser: str | None = setting(None, "The same for reasoning. `passthrough` turns a parser off.")
    parser: Literal["legacy", "symphony"] = setting(
        "legacy", "Under `symphony`, a family's name in one of those two flags sets the other too."
    )
    late_system_messages: tuple[str, ...] = setting(
        (), "`keep` them in place where the template can (the default) or `fold` them; also MODEL=CHOICE."
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ParserSettings):
    """Tokenizer and template"""

    model_path: str | None = setting(None, "Folder or hub id to load the tokenizer from.", "--model")
    tokenizer_path: str | None = setting(None, "The same, and it wins over --model-path.")
    chat_template: str | None = setting(None, "A Jinja file to use in place of the model's template.")
    disable_tokenizer_autoload: bool = setting(False, "Load no tokenizer that a flag does not name.")
    tokenizer_cache_l1_max_memory: int = setting(
        16 * 2**20, "Bytes for the ids of recently seen prompt segments; 0 turns the cache off.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class RequestSettings:
    """Requests"""

    request_timeout_secs: float = setting(1800, "Deadline of a whole request.", minimum=0.01)
    max_payload_size: int = setting(512 * 2**20, "Largest request body, in bytes.", minimum=1)
    sse_keepalive_secs: float = setting(15, "Longest silence on a stream; 0 sends no keep-alives.", minimum=0)
    client_stall_timeout_secs: float = setting(
        60, "Drop a client that has taken none of its reply for this long.", minimum=0.01
    )
    header_read_timeout_secs: float = setting(
        30, "Close a new connection that has sent no whole request head by then; 0 waits.", minimum=0
    )
    idle_connection_timeout_secs: float = setting(
        620, "Close a client connection that has had no request for this long; 0 keeps it.", minimum=0
    )
    shutdown_grace_period_secs: float = setting(180, "How long SIGTERM waits for open requests.", minimum=0)
    request_id_headers: tuple[str, ...] = setting(
        ("x-request-id", "x-correlation-id", "x-trace-id", "request-id"), "Headers that may name the request."
    )
    max_concurrent_requests: int = setting(
        -1, "Requests served at once; -1 is 1024 a core and at least 4096, 0 is no limit.", minimum=-1
    )
    max_background_responses: int = setting(
        1024, "Unfinished background responses that each process holds; 0 refuses them.", minimum=0
    )
    queue_size: int = setting(100, "Requests that may wait for a place; more get a 429.", minimum=0)
    queue_timeout_secs: float = setting(60, "A request that waited this long gets a 503.", minimum=0)
    rate_limit_tokens_per_second: float = setting(
        0, "Requests admitted a second, in bursts up to the concurrency limit; 0 is no limit.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class RetrySettings:
    """Retries and migration"""

    retry_max_retries: int = setting(5, "Attempts for one request, the first included.", minimum=1)
    retry_initial_backoff_ms: float = setting(50, "Wait before trying the same workers again.", minimum=0)
    retry_max_backoff_ms: float = setting(30000, "The longest such wait.", minimum=0)
    retry_backoff_multiplier: float = setting(
        1.5, "Growth of the wait from one attempt to the next.", minimum=1
    )
    retry_jitter_factor: float = setting(0.2, "Random share of the wait.", minimum=0, maximum=1)
    retry_budget_ratio: float = setting(
        0.2, "Retries earned by each request, for workers that answer with errors.", minimum=0
    )
    disable_retries: bool = setting(False, "One attempt only, and no migration.")
    disable_migration: bool = setting(False, "Fail a stream whose worker dies; do not continue it elsewhere.")


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    """Logs"""

    log_level: Literal["debug", "info", "warn", "error"] = setting("info", "The least severe level to log.")
    log_json: bool = setting(False, "Log one JSON object a line.")
    log_dir: str | None = setting(None, "Also log to daily files in this folder.")


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(
    ListenSettings,
    AccessSettings,
    ScalingSettings,
    FleetSettings,
    DiscoverySettings,
    RoutingSettings,
    SplitSettings,
    HealthSettings,
    ModelSettings,
    RequestSettings,
    TenantSettings,
    RetrySettings,
    StorageSettings,
    McpSettings,
    MediaSettings,
    SenderSettings,
    ExtensionSettings,
    LogSettings,
):
    def __post_init__(self) -> None:
        """Checks each value as its flag's is checked, and raises `SetupError`."""
        for entry in settings_of(GatewaySettings):
            if (value := getattr(self, entry.name)) is not getattr(type(self), entry.name):
                object.__setattr__(self, entry.name, checked(entry, value))
