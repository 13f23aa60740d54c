"""Engines that speak vLLM's gRPC service: vLLM itself, and the built-in engine."""

from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager

import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.errors import WorkerError
from herder.core.handoff import Rendezvous
from herder.core.job import Job, TokenSink
from herder.core.media import MediaItem
from herder.core.prompt import TokenIds
from herder.engines.base import Target
from herder.engines.failures import WorkerErrors
from herder.engines.grpc.service import UNIMPLEMENTED, GrpcEngine, Reader, Send, sampling_defaults
from herder.engines.grpc.vllm.delivery import MediaDelivery
from herder.engines.grpc.vllm.encode import encode_job, read_rendezvous
from herder.engines.grpc.vllm.generate import (
    BeamStream,
    GenerateStream,
    WholeStream,
    comes_at_once,
    generate_request,
)
from herder.engines.grpc.vllm.handoff import handoff_support, kv_facts
from herder.engines.grpc.vllm.media import media_support
from herder.engines.labels import labels
from herder.engines.sampling import CONSTRAINTS
from herder.net.grpc import GrpcChannel
from herder.net.http2 import Body
from herder.wire.herder_service import (
    ENCODE,
    GET_CAPABILITIES,
    GET_COUNTERS,
    OPTIONS_KEY,
    PULL_LABEL,
    Options,
    WorkerCapabilities,
)
from herder.wire.paths import Recipient
from herder.wire.sender import TensorSender

MODEL_LABELS = ("model_path", "served_model_name", "tokenizer_path", "model_type", "max_context_length")
SERVER_LABELS = ("data_parallel_size", "block_size", "max_num_seqs", "model_dtype", "pairing_protocol")
KV_LABELS = ("kv_role", "kv_connector")
MEDIA_LABELS = ("shm_namespace_id", "mm_device_do_normalize", "mm_processor", "multimodal_encoder_dtype")


class VllmGrpc(GrpcEngine):
    messages = pb
    service = "/vllm.grpc.engine.VllmEngine/"

    def __init__(self, channel: GrpcChannel, target: Target, tensors: TensorSender) -> None:
        super().__init__(channel, target, tensors)
        self._media = MediaDelivery(tensors)

    async def embed(self, job_id: str, ids: TokenIds, call: Call) -> Sequence[float]:
        await self._confirm_model()
        request = pb.EmbedRequest(request_id=job_id, tokenized=pb.TokenizedInput(input_ids=ids))
        return (await self._ask("Embed", pb.EmbedResponse, request, call)).embedding[:]

    @asynccontextmanager
    async def encode(self, item: MediaItem, call: Call) -> AsyncIterator[Rendezvous]:
        await self._confirm_model()
        job = encode_job(item)
        replies: list[bytes] = []

        async def send(request: Body, read: Reader) -> None:
            with WorkerErrors():
                await self._channel.stream(ENCODE, request, read, self._metadata(call))

        def keep(message: bytes) -> bool:
            replies.append(message)
            return len(replies) == 1

        try:
            await self._send(job, send, keep)
            yield read_rendezvous(replies)
        finally:
            self.abort(job.id, call)

    async def describe(self) -> EngineInfo:
        model = await self._ask("GetModelInfo", pb.GetModelInfoResponse)
        server = await self._ask("GetServerInfo", pb.GetServerInfoResponse)
        said = await self._ask_herder(GET_CAPABILITIES)
        own = WorkerCapabilities.decode(said) if said else WorkerCapabilities.of_vllm(model.is_generation)
        media = media_support(model, server)
        self._media.dtype = media.dtype
        self._media.max_message_bytes = own.max_message_bytes
        self._media.recipient = Recipient(
            runtime=own.runtime, shm_namespace_id=server.shm_namespace_id, pulls=own.supports_rdma_pull
        )
        self._remember_model((model.served_model_name, model.model_path))
        facts = {key: getattr(model, key) for key in MODEL_LABELS}
        facts |= {key: getattr(server, key) for key in SERVER_LABELS + KV_LABELS}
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
                filtered_logprobs=own.filtered_logprobs,
                searches_beams=own.searches_beams,
                cache_events=own.cache_events,
                media=media,
                handoff=handoff_support(own),
                encodes=own.encodes,
                takes_embeddings=own.takes_embeddings,
                pins_ranks=True,
            ),
            runtime=own.runtime,
            tokenizer=model.tokenizer_path or model.model_path,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            block_size=own.block_size or server.block_size or None,
            ranks=max(server.data_parallel_size, 1),
            max_running=max(server.max_num_seqs, 0) or None,
            kv=kv_facts(server, own),
            sampling_defaults=sampling_defaults(model.default_sampling_params_json),
            labels=labels(**facts),
        )

    async def server_info(self) -> bytes:
        info = await super().server_info()
        if counters := await self._ask_herder(GET_COUNTERS):
            return msgspec.json.encode({**msgspec.json.decode(info), "counters": msgspec.Raw(counters)})
        return info

    async def _model_identity(self) -> object:
        model = await self._ask("GetModelInfo", pb.GetModelInfoResponse)
        return model.served_model_name, model.model_path

    def _stream(self, job: Job, sink: TokenSink) -> GenerateStream:
        if job.sampling.beams:
            return BeamStream(job, sink)
        return (WholeStream if comes_at_once(job) else GenerateStream)(job, sink)

    def _job_metadata(self, job: Job) -> dict[str, str]:
        filtered, beams = job.sampling.logprobs_mode == "filtered", job.sampling.beams
        return (
            {OPTIONS_KEY: msgspec.json.encode(Options(filtered, beams)).decode()} if filtered or beams else {}
        )

    def _send(self, job: Job, send: Send, read: Reader) -> Awaitable[None]:
        rank = self._target.url.rank
        if job.media or job.links:
            return self._media.deliver(job, rank, self.tensor_options, send, read)
        return send(generate_request(job, rank), read)

    def _abort_request(self, job_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_ids=[job_id])

    async def _ask_herder(self, method: str) -> bytes | None:
        """None from a worker that lacks this part of Herder's own service."""
        try:
            with WorkerErrors():
                return await self._channel.unary(method, b"", self._metadata())
        except WorkerError as error:
            if error.status != UNIMPLEMENTED:
                raise
            return None
