"""What the fleet and the pipeline need from an engine. Every failure is a `WorkerError`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from msgspec import Struct, field

from herder.core.cache_events import CacheBatch
from herder.core.call import Call
from herder.core.capabilities import EngineInfo, Load
from herder.core.handoff import KvLeg, Rendezvous
from herder.core.job import Job, JobEnd, TokenSink
from herder.core.media import MediaItem
from herder.core.prompt import TokenIds
from herder.engines.urls import ConnectionMode, WorkerUrl
from herder.net.http1 import ReplySink
from herder.settings.transport import TransportMode

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

WorkerSocket: TypeAlias = "ClientWebSocketResponse[bool]"


class Target(Struct, frozen=True, kw_only=True):
    """What the operator has said of one worker. None leaves a value to be found out."""

    url: WorkerUrl
    mode: str | None = None
    runtime: str | None = None
    provider: str | None = None
    api_key: str | None = None
    model: str | None = None
    bootstrap_port: int | None = None
    handshake_address: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


class Engine(Protocol):
    connection_mode: ConnectionMode
    """For display and metric labels."""
    api_key: str | None

    async def describe(self) -> EngineInfo: ...

    async def check_health(self) -> None: ...

    async def loads(self) -> Sequence[Load]:
        """Empty if the engine does not say."""

    async def flush_cache(self) -> None:
        """The status 501 says that it cannot."""

    async def model_info(self) -> bytes:
        """The engine's own account of its model, as JSON."""

    async def server_info(self) -> bytes:
        """The engine's own account of its settings, as JSON."""

    def disconnect(self) -> None:
        """Fails every call in progress. The next call connects afresh."""


class Generates(Protocol):
    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        """Returns None if the sink ended the job. Leaving early in any way aborts the work."""


class JobEngine(Generates, Protocol):
    def abort(self, job_id: str, call: Call) -> None:
        """Frees what a prefill job left for a decode that will not come, if the engine lets it."""


class Encoder(Protocol):
    def encode(self, item: MediaItem, call: Call) -> AbstractAsyncContextManager[Rendezvous]:
        """Entered once the worker has taken the item. Leaving, which never waits, frees what is unclaimed."""


@runtime_checkable
class TokenEngine(Engine, JobEngine, Protocol):
    async def embed(self, job_id: str, ids: TokenIds, call: Call) -> Sequence[float]: ...

    async def tokenizer_bundle(self) -> bytes:
        """A ZIP archive of the tokenizer's files."""

    async def follow_cache(self, deliver: Callable[[CacheBatch], None]) -> None:
        """Delivers KV events until the stream breaks. Returns only if the engine publishes none."""


class TensorOptions(Struct, frozen=True, kw_only=True):
    """What the operator has set for one worker. None leaves a value to the settings or to the worker."""

    mode: TransportMode | None = None
    shm_min_bytes: int | None = None
    pulls: bool | None = None


@runtime_checkable
class TensorEngine(Protocol):
    tensor_options: TensorOptions


class Posts(Protocol):
    async def post(self, path: str, body: bytes, sink: ReplySink, call: Call) -> None:
        """Returns when the reply is whole. Leaving early closes the connection, which aborts the work."""


class PostsForms(Protocol):
    async def post_form(self, path: str, body: bytes, content_type: str, sink: ReplySink, call: Call) -> None:
        """As `post`, for a body that is not JSON."""


class OpensSockets(Protocol):
    def socket(
        self, target: str, protocols: Sequence[str], call: Call
    ) -> AbstractAsyncContextManager[WorkerSocket]:
        """Entered once the worker has accepted the WebSocket, whose text comes as bytes."""


@runtime_checkable
class Profiles(Protocol):
    async def start_profile(self, options: Mapping[str, object]) -> None: ...

    async def stop_profile(self) -> None: ...


@runtime_checkable
class ExportsMetrics(Protocol):
    async def metrics(self) -> bytes:
        """In Prometheus's text format, and empty if it has none."""


class PostsLegs(Protocol):
    async def post_leg(
        self, path: str, fields: Mapping[str, object], leg: KvLeg, sink: ReplySink, call: Call
    ) -> None:
        """As `post`, for a body that is one leg of a handoff."""


@runtime_checkable
class Announcer(Protocol):
    async def until_change(self) -> None:
        """Returns when the engine has gone or come, which no poll would show as soon."""


def with_key(headers: dict[str, str], api_key: str | None) -> dict[str, str]:
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    return headers
