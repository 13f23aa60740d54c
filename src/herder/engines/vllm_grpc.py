"""Engines that speak vLLM's gRPC service: vLLM itself, and the built-in engine."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from typing import TypeVar, get_args

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.cache_events import CacheBatch
from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo, Load
from herder.core.errors import Fault, WorkerError
from herder.core.job import Job, JobEnd, TokenSink
from herder.core.prompt import TokenIds
from herder.core.request import ConstraintKind
from herder.engines.base import TensorOptions, with_key
from herder.engines.failures import WorkerErrors
from herder.engines.http_reports import label
from herder.engines.kv_events import read_cache_batch
from herder.engines.vllm_delivery import MediaDelivery
from herder.engines.vllm_generate import GenerateStream, generate_request
from herder.engines.vllm_media import media_support
from herder.net.grpc import GrpcChannel
from herder.net.http2 import Body
from herder.wire.herder_service import GET_CAPABILITIES, PULL_LABEL, WorkerCapabilities
from herder.wire.paths import Recipient
from herder.wire.sender import TensorSender

SERVICE = "/vllm.grpc.engine.VllmEngine/"
UNIMPLEMENTED = 501
MAX_BUNDLE_BYTES = 200 * 2**20
CONSTRAINTS: frozenset[ConstraintKind] = frozenset(get_args(ConstraintKind))
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
MODEL_LABELS = ("model_path", "served_model_name", "tokenizer_path", "model_type", "max_context_length")
SERVER_LABELS = ("data_parallel_size", "block_size", "max_num_seqs", "model_dtype", "kv_role", "kv_connector")
MEDIA_LABELS = ("shm_namespace_id", "mm_device_do_normalize", "mm_processor", "multimodal_encoder_dtype")
FORWARDED_HEADERS = ("traceparent", "tracestate", "x-request-id", "authorization")

MessageT = TypeVar("MessageT", bound=Message)


class VllmGrpc:
    connection_mode = "grpc"

    def __init__(self, channel: GrpcChannel, tensors: TensorSender) -> None:
        self._channel = channel
        self._media = MediaDelivery(tensors)
        self.tensor_options = TensorOptions()
        self._described: tuple[str, str] | None = None
        self._session: object = None
        self.api_key: str | None = None

    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        await self._confirm_model()
        stream = GenerateStream(job, sink)
        metadata = self._metadata(call)

        async def send(request: Body, read: Callable[[bytes], bool]) -> None:
            with WorkerErrors():
                await self._channel.stream(SERVICE + "Generate", request, read, metadata, call.flow)

        try:
            if job.media or job.links:
                await self._media.deliver(job, self.tensor_options, send, stream.read)
            else:
                await send(generate_request(job), stream.read)
        except WorkerError:
            if stream.end is None:
                raise
        finally:
            if stream.end is None:
                abort = pb.AbortRequest(request_ids=[job.id])
                self._channel.notify(SERVICE + "Abort", abort.SerializeToString(), metadata)
        if stream.end is None and not stream.stopped:
            raise WorkerError("The worker ended its reply without a finish reason")
        return stream.end

    async def embed(self, job_id: str, ids: TokenIds, call: Call) -> Sequence[float]:
        await self._confirm_model()
        request = pb.EmbedRequest(request_id=job_id, tokenized=pb.TokenizedInput(input_ids=ids))
        return (await self._ask("Embed", pb.EmbedResponse, request, call)).embedding[:]

    async def describe(self) -> EngineInfo:
        model = await self._ask("GetModelInfo", pb.GetModelInfoResponse)
        server = await self._ask("GetServerInfo", pb.GetServerInfoResponse)
        own = await self._own_capabilities() or WorkerCapabilities.of_vllm(model.is_generation)
        media = media_support(model, server)
        self._media.dtype = media.dtype
        self._media.max_message_bytes = own.max_message_bytes
        self._media.recipient = Recipient(
            runtime=own.runtime, shm_namespace_id=server.shm_namespace_id, pulls=own.supports_rdma_pull
        )
        self._described, self._session = (model.served_model_name, model.model_path), self._channel.session
        facts = {key: getattr(model, key) for key in MODEL_LABELS}
        facts |= {key: getattr(server, key) for key in SERVER_LABELS}
        if media.modalities:
            facts |= {key: getattr(server, key) for key in MEDIA_LABELS}
        facts[PULL_LABEL] = own.supports_rdma_pull
        return EngineInfo(
            models=(model.served_model_name or model.model_path,),
            capabilities=Capabilities(
                takes_tokens=True,
                generates=own.generates,
                embeds=own.embeds,
                constraints=frozenset(kind for kind in CONSTRAINTS if kind in own.constraints),
                prompt_logprobs=own.prompt_logprobs,
                cache_events=own.cache_events,
                media=media,
            ),
            runtime=own.runtime,
            tokenizer=model.tokenizer_path or model.model_path,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            block_size=own.block_size or server.block_size or None,
            sampling_defaults=_sampling_defaults(model.default_sampling_params_json),
            labels={key: label(value) for key, value in facts.items() if value},
        )

    async def check_health(self) -> None:
        reply = await self._ask("HealthCheck", pb.HealthCheckResponse)
        if not reply.healthy:
            raise WorkerError(f"The worker says that it is unhealthy: {reply.message}")

    async def loads(self) -> Sequence[Load]:
        await self._confirm_model()
        request = pb.GetLoadsRequest(include=["core", "disagg", "queues", "memory"])
        reply = await self._ask("GetLoads", pb.GetLoadsResponse, request)
        return [Load(**{key: getattr(rank, key) for key in Load.__struct_fields__}) for rank in reply.loads]

    async def flush_cache(self) -> None:
        reply = await self._ask("FlushCache", common_pb2.FlushCacheResponse)
        if not reply.success:
            raise WorkerError(reply.message or "The worker is too busy to flush its cache", Fault.BUSY)

    async def model_info(self) -> bytes:
        return _as_json(await self._ask("GetModelInfo", pb.GetModelInfoResponse))

    async def server_info(self) -> bytes:
        return _as_json(await self._ask("GetServerInfo", pb.GetServerInfoResponse))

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
            await self._channel.stream(SERVICE + "GetTokenizer", b"", collect, self._metadata())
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
                await self._channel.stream(SERVICE + "SubscribeKvEvents", b"", read, self._metadata())
        except WorkerError as error:
            if error.status != UNIMPLEMENTED:
                raise
        else:
            raise WorkerError("The worker ended its KV event stream")

    def disconnect(self) -> None:
        self._channel.disconnect()

    async def _confirm_model(self) -> None:
        """A job names no model, so a worker that was restarted with another would answer it all the same."""
        if self._described is None or (self._session and self._session is self._channel.session):
            return
        model = await self._ask("GetModelInfo", pb.GetModelInfoResponse)
        if (model.served_model_name, model.model_path) != self._described:
            raise WorkerError("The worker now serves another model", Fault.STALE, status=503)
        self._session = self._channel.session

    async def _own_capabilities(self) -> WorkerCapabilities | None:
        try:
            with WorkerErrors():
                return WorkerCapabilities.decode(
                    await self._channel.unary(GET_CAPABILITIES, b"", self._metadata())
                )
        except WorkerError as error:
            if error.status != UNIMPLEMENTED:
                raise
            return None

    async def _ask(
        self, method: str, reply: type[MessageT], request: Message | None = None, call: Call | None = None
    ) -> MessageT:
        body = request.SerializeToString() if request else b""
        with WorkerErrors():
            return reply.FromString(await self._channel.unary(SERVICE + method, body, self._metadata(call)))

    def _metadata(self, call: Call | None = None) -> dict[str, str]:
        forwarded = call.forwarded if call else {}
        return with_key(
            {name: forwarded[name] for name in FORWARDED_HEADERS if name in forwarded}, self.api_key
        )


def _sampling_defaults(text: str) -> dict[str, float]:
    try:
        given = msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError:
        return {}
    return {key: value for key in SAMPLING_DEFAULTS if isinstance(value := given.get(key), int | float)}


def _as_json(message: Message) -> bytes:
    return msgspec.json.encode(
        MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    )
