"""What the engines' gRPC services have in common."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message
from smg_grpc_proto.generated import common_pb2

from herder.core.cache_events import CacheBatch
from herder.core.call import Call
from herder.core.capabilities import EngineInfo, Load
from herder.core.errors import Fault, WorkerError
from herder.core.job import Job, JobEnd, TokenSink
from herder.core.prompt import TokenIds
from herder.engines.base import Target, TensorOptions, with_key
from herder.engines.failures import WorkerErrors
from herder.engines.grpc.kv_events import read_cache_batch
from herder.engines.urls import ConnectionMode
from herder.net.grpc import GrpcChannel
from herder.net.http2 import Body
from herder.wire.sender import TensorSender

UNIMPLEMENTED = 501
MAX_BUNDLE_BYTES = 200 * 2**20
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
LOAD_SECTIONS = ("core", "disagg", "queues", "memory")
FORWARDED_HEADERS = frozenset({"traceparent", "tracestate", "x-request-id", "authorization"})

MessageT = TypeVar("MessageT", bound=Message)
Reader = Callable[[bytes], bool]
Send = Callable[[Body, Reader], Awaitable[None]]


class Stream(Protocol):
    """Reads the messages of one Generate call."""

    end: JobEnd | None
    stopped: bool
    """The sink wanted no more."""

    def read(self, message: bytes) -> bool: ...


class GrpcEngine(ABC):
    connection_mode: ConnectionMode = "grpc"
    service: ClassVar[str]
    """The path of its methods, with a slash at either end."""
    messages: Any
    """Generated from its .proto file. The engines name most messages alike."""

    def __init__(self, channel: GrpcChannel, target: Target, tensors: TensorSender) -> None:
        self._channel = channel
        self._target = target
        self._tensors = tensors
        self._described: object = None
        self._session: object = None
        self.tensor_options = TensorOptions()
        self.api_key = target.api_key

    @abstractmethod
    async def describe(self) -> EngineInfo: ...

    @abstractmethod
    async def _model_identity(self) -> object:
        """Asks what it serves. `describe` passes the same value to `_remember_model`."""

    @abstractmethod
    def _stream(self, job: Job, sink: TokenSink) -> Stream: ...

    @abstractmethod
    def _send(self, job: Job, send: Send, read: Reader) -> Awaitable[None]: ...

    async def check_health(self) -> None:
        reply = await self._ask("HealthCheck", self.messages.HealthCheckResponse)
        if not reply.healthy:
            raise WorkerError(f"The worker says that it is unhealthy: {reply.message}")

    async def loads(self) -> Sequence[Load]:
        await self._confirm_model()
        if not hasattr(self.messages, "GetLoadsRequest"):
            return ()
        request = self.messages.GetLoadsRequest(include=LOAD_SECTIONS)
        reply = await self._ask("GetLoads", self.messages.GetLoadsResponse, request)
        return [self._read_load(rank) for rank in reply.loads]

    async def model_info(self) -> bytes:
        return as_json(await self._ask("GetModelInfo", self.messages.GetModelInfoResponse))

    async def server_info(self) -> bytes:
        return as_json(await self._ask("GetServerInfo", self.messages.GetServerInfoResponse))

    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        if not (self._session and self._session is self._channel.session):
            await self._confirm_model()
        stream, metadata = self._stream(job, sink), self._metadata(call) | self._job_metadata(job)

        async def send(request: Body, read: Reader) -> None:
            if isinstance(request, bytes):
                request = deque([request])  # Sending empties it, so a long answer does not hold the prompt.
            with WorkerErrors():
                await self._channel.stream(self.service + "Generate", request, read, metadata, call.flow)

        try:
            await self._send(job, send, stream.read)
        except WorkerError:
            if stream.end is None:
                raise
        finally:
            if stream.end is None:
                self.abort(job.id, call)
        if stream.end is None and not stream.stopped:
            raise WorkerError("The worker ended its reply without a finish reason")
        return stream.end

    def abort(self, job_id: str, call: Call) -> None:
        request = self._abort_request(job_id).SerializeToString()
        self._channel.notify(self.service + "Abort", request, self._metadata(call))

    async def embed(self, job_id: str, ids: TokenIds, call: Call) -> Sequence[float]:
        raise WorkerError("The worker gives no embeddings", Fault.CLIENT, status=400)

    async def flush_cache(self) -> None:
        reply = await self._ask("FlushCache", common_pb2.FlushCacheResponse)
        if not reply.success:
            raise WorkerError(reply.message or "The worker is too busy to flush its cache", Fault.BUSY)

    async def start_profile(self, options: Mapping[str, object]) -> None:
        if unknown := options.keys() - common_pb2.StartProfileRequest.DESCRIPTOR.fields_by_name.keys():
            raise WorkerError(f"A gRPC worker's profiler has no option {min(unknown)[:64]!r}", Fault.CLIENT)
        await self._profile("StartProfile", ParseDict(dict(options), common_pb2.StartProfileRequest()))

    async def stop_profile(self) -> None:
        await self._profile("StopProfile", common_pb2.StopProfileRequest())

    async def _profile(self, method: str, request: Message) -> None:
        try:
            reply = await self._ask(method, common_pb2.ProfileResponse, request)
        except WorkerError as error:
            if error.status == UNIMPLEMENTED:
                error.message = "The worker has no profiler"
            raise
        if not reply.success:
            raise WorkerError(reply.message or "The worker's profiler refused")

    async def tokenizer_bundle(self) -> bytes:
        bundle = bytearray()
        promised = ""

        def collect(message: bytes) -> bool:
            nonlocal promised
            chunk = common_pb2.GetTokenizerChunk.FromString(message)
            bundle.extend(chunk.data)
            promised = chunk.sha256 or promised
            if len(bundle) > MAX_BUNDLE_BYTES:
                raise WorkerError(f"The worker's tokenizer bundle is over {MAX_BUNDLE_BYTES} bytes")
            return True

        with WorkerErrors():
            await self._channel.stream(self.service + "GetTokenizer", b"", collect, self._metadata())
        if (await asyncio.to_thread(hashlib.sha256, bundle)).hexdigest() != promised.lower():
            raise WorkerError("The worker's tokenizer bundle does not match its checksum")
        return bytes(bundle)

    async def follow_cache(self, deliver: Callable[[CacheBatch], None]) -> None:
        def read(message: bytes) -> bool:
            if batch := read_cache_batch(message):
                deliver(batch)
            return True

        try:
            with WorkerErrors():
                await self._channel.stream(self.service + "SubscribeKvEvents", b"", read, self._metadata())
        except WorkerError as error:
            if error.status != UNIMPLEMENTED:
                raise
        else:
            raise WorkerError("The worker ended its KV event stream")

    def disconnect(self) -> None:
        self._channel.disconnect()

    def _job_metadata(self, job: Job) -> dict[str, str]:
        return {}

    def _abort_request(self, job_id: str) -> Message:
        request: Message = self.messages.AbortRequest(request_id=job_id)
        return request

    def _read_load(self, rank: Any) -> Load:
        return Load(**{key: getattr(rank, key) for key in Load.__struct_fields__})

    def _remember_model(self, identity: object) -> None:
        self._described, self._session = identity, self._channel.session

    async def _confirm_model(self) -> None:
        """A job names no model, so a worker that was restarted with another would answer it all the same."""
        if self._described is None or (self._session and self._session is self._channel.session):
            return
        try:
            identity = await self._model_identity()
        except WorkerError as error:
            if error.status != UNIMPLEMENTED:
                raise
            raise WorkerError("The worker now runs another engine", Fault.STALE, status=503) from error
        if identity != self._described:
            raise WorkerError("The worker now serves another model", Fault.STALE, status=503)
        self._session = self._channel.session

    async def _ask(
        self, method: str, reply: type[MessageT], request: Message | None = None, call: Call | None = None
    ) -> MessageT:
        body = request.SerializeToString() if request else b""
        with WorkerErrors():
            answer = await self._channel.unary(self.service + method, body, self._metadata(call))
            return reply.FromString(answer)

    def _metadata(self, call: Call | None = None) -> dict[str, str]:
        forwarded = call.forwarded if call else {}
        return with_key(
            {name: forwarded[name] for name in forwarded.keys() & FORWARDED_HEADERS}, self.api_key
        )


def sampling_defaults(text: str) -> dict[str, float]:
    try:
        given = msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError:
        return {}
    return {key: value for key in SAMPLING_DEFAULTS if isinstance(value := given.get(key), int | float)}


def as_json(message: Message) -> bytes:
    fields = MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return msgspec.json.encode(fields)
