"""`vllm.grpc.engine.VllmEngine`, over a simulated backend."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import grpc
from msgspec import structs
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineServicer

from herder.core.prompt import TokenIds, pack_ids
from herder.sim.answer import embedding_of
from herder.sim.backend import Backend
from herder.sim.script import Interrupted, Reply, SimCall, refusal
from herder.sim.sockets import cut_connections
from herder.sim.spec import VLLM_VERSION
from herder.sim.status import grpc_code
from herder.sim.vllm_grpc import kv_events
from herder.sim.vllm_grpc.generate import Responses, limits_of
from herder.sim.vllm_grpc.media import SimMedia
from herder.wire.bundle import bundle_chunks, pack_bundle
from herder.wire.herder_service import WorkerCapabilities

FLUSH_RETRY_SECONDS = 0.05


class VllmService(VllmEngineServicer):
    def __init__(self, backend: Backend) -> None:
        self.port = 0
        self._backend = backend
        self.media = SimMedia(backend.spec)
        self._generating: dict[asyncio.Task[None], str] = {}

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._receive("Generate", request, context) as call:
            responses = Responses(call, context)
            call.prompts = [self._prompt_of(request)]
            work = asyncio.create_task(self._generate(call, responses))
            self._generating[work] = request.request_id
            try:
                await work
            except asyncio.CancelledError:
                if work in self._generating:  # Otherwise `Abort` cancelled it, and the caller still listens.
                    raise
                call.outcome = "aborted"
                with suppress(grpc.aio.BaseError):
                    await responses.send_aborted()
            except grpc.aio.BaseError:
                call.outcome = call.outcome or "aborted"
            finally:
                self._generating.pop(work, None)

    def _prompt_of(self, request: pb.GenerateRequest) -> TokenIds:
        if request.HasField("text"):
            return self._backend.tokenizer.encode(request.text, add_special_tokens=True)
        return pack_ids(request.tokenized.input_ids)

    async def _generate(self, call: SimCall, responses: Responses) -> None:
        backend, request = self._backend, call.request
        call.media = await self.media.receive(request)
        await backend.admit(call, call.prompts)
        reply = backend.script.next_reply(call)
        if not isinstance(reply, Reply):
            raise refusal("A raw reply can only be sent over HTTP", 500)
        answers = backend.answers(call, limits_of(request.sampling_params), reply)
        await backend.play(call, reply, answers, responses.send)

    async def Embed(self, request: pb.EmbedRequest, context: Any) -> pb.EmbedResponse:
        ids = pack_ids(request.tokenized.input_ids)
        async with self._receive("Embed", request, context) as call:
            await self._backend.admit(call, [ids])
            await self._backend.checkpoint(call, 0)
            vector = embedding_of(ids)
            return pb.EmbedResponse(embedding=vector, prompt_tokens=len(ids), embedding_dim=len(vector))
        return pb.EmbedResponse()

    @asynccontextmanager
    async def _receive(self, method: str, request: Any, context: Any) -> AsyncIterator[SimCall]:
        call = SimCall(method, request, dict(context.invocation_metadata()), self._backend.tokenizer)
        try:
            with self._backend.recording(call):
                yield call
        except Interrupted as interruption:
            failure = interruption.failure
            if failure.kind == "die":
                cut_connections(self.port, int(context.peer().rpartition(":")[2]))
            if failure.kind != "end":
                await context.abort(grpc.StatusCode[grpc_code(failure.status)], failure.message)

    async def Abort(self, request: pb.AbortRequest, context: Any) -> pb.AbortResponse:
        await self._backend.awake.wait()
        for work in [work for work, id in self._generating.items() if id in request.request_ids]:
            del self._generating[work]
            work.cancel()
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> pb.HealthCheckResponse:
        await self._backend.awake.wait()
        healthy = self._backend.healthy
        return pb.HealthCheckResponse(healthy=healthy, message="Health" if healthy else "Engine is not alive")

    async def GetModelInfo(self, request: Any, context: Any) -> pb.GetModelInfoResponse:
        await self._backend.awake.wait()
        spec, tokenizer = self._backend.spec, self._backend.tokenizer
        folder = spec.tokenizer_path or str(tokenizer.folder)
        return pb.GetModelInfoResponse(
            model_path=folder,
            tokenizer_path=folder,
            served_model_name=spec.model,
            is_generation=not spec.embedding_model,
            max_context_length=spec.context_length,
            max_req_input_len=spec.context_length,
            vocab_size=tokenizer.vocab_size,
            supports_vision=bool(spec.vision),
            model_type="llama",
            architectures=["LlamaModel" if spec.embedding_model else "LlamaForCausalLM"],
            eos_token_ids=[] if tokenizer.eos is None else [tokenizer.eos],
            default_sampling_params_json=json.dumps(spec.sampling_defaults) if spec.sampling_defaults else "",
        )

    async def GetServerInfo(self, request: Any, context: Any) -> pb.GetServerInfoResponse:
        await self._backend.awake.wait()
        model = self._backend.spec.engine
        info = pb.GetServerInfoResponse(
            data_parallel_size=1, block_size=model.block_size, max_num_seqs=model.max_running or 0
        )
        info.MergeFrom(self.media.server_info())
        return info

    async def capabilities(self) -> WorkerCapabilities:
        generates = not self._backend.spec.embedding_model
        return WorkerCapabilities.of_vllm(generates, self.media.receiver.supports_rdma_pull)

    async def GetLoads(self, request: Any, context: Any) -> pb.GetLoadsResponse:
        await self._backend.awake.wait()
        return pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=VLLM_VERSION,
            dp_rank_count=1,
            loads=[pb.SchedulerLoad(**structs.asdict(self._backend.load()))],
        )

    async def FlushCache(
        self, request: common_pb2.FlushCacheRequest, context: Any
    ) -> common_pb2.FlushCacheResponse:
        await self._backend.awake.wait()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + request.timeout_s
        while not self._backend.engine.flush():
            if not request.timeout_s:
                return common_pb2.FlushCacheResponse(success=False, message="Requests are still running")
            if loop.time() >= deadline:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Requests are still running")
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return common_pb2.FlushCacheResponse(success=True, message="Cache flushed")

    async def GetTokenizer(self, request: Any, context: Any) -> None:
        await self._backend.awake.wait()
        for chunk in bundle_chunks(await asyncio.to_thread(pack_bundle, self._backend.tokenizer.folder)):
            await context.write(chunk)

    async def SubscribeKvEvents(self, request: common_pb2.SubscribeKvEventsRequest, context: Any) -> None:
        await self._backend.awake.wait()
        await kv_events.publish(self._backend, request.start_sequence_number, context)
