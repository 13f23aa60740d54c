"""vLLM's gRPC service."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack

import grpc
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineServicer

from herder.core.errors import InvalidRequest
from herder.wire.bundle import bundle_chunks, pack_bundle
from herder.worker.batcher import EmbeddingEngine
from herder.worker.engine import Engine
from herder.worker.handoff.exchange import Exchange
from herder.worker.handoff.legs import Leg
from herder.worker.rpc import descriptions, kv_events, media, requests
from herder.worker.rpc.replies import Replies
from herder.worker.rpc.status import Context, reporting
from herder.worker.served import ServedModel

FLUSH_RETRY_SECS = 0.05


class VllmService(VllmEngineServicer):
    def __init__(self, model: ServedModel, exchange: Exchange | None) -> None:
        self._model = model
        self._exchange = exchange
        self._engine = model.engine
        self._started = time.monotonic()
        self._bundle: asyncio.Task[bytes] | None = None

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        """Writes to the context and does not yield: a cancelled generator is only closed when it is
        collected, and would hold its blocks until then."""
        async with reporting(context):
            if not isinstance(engine := self._engine, Engine):
                kind = "an encoder" if self._model.vision else "an embedding model"
                raise InvalidRequest(f"{self._model.name} is {kind} here, and cannot generate")
            model, exchange = self._model, self._exchange
            leg, options = Leg.read(request), requests.read_options(context, model)
            if leg != Leg() and not exchange:
                raise InvalidRequest(
                    "kv_transfer_params_json is set, and this worker was started with no --role"
                )
            size = max(options.beams.widths) if options.beams else request.sampling_params.n or 1
            with engine.reserve(request.request_id, size) as place, ExitStack() as stack:
                items = await media.receive(request, model, place, leg.needs_pixels)
                sequences = await asyncio.to_thread(requests.read_generate, request, model, items, options)
                if exchange:
                    await exchange.collect(leg, engine, sequences)
                generation = stack.enter_context(engine.generate(place, sequences))
                if exchange and leg.do_remote_decode:
                    stack.enter_context(
                        exchange.offering_prompt(request.request_id, engine, generation, context.peer())
                    )
                replies = Replies(generation, request.stream)
                async for delta in generation.deltas(request.stream):
                    for reply in replies.of(delta):
                        await context.write(reply)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with reporting(context):
            if not isinstance(engine := self._engine, EmbeddingEngine):
                raise InvalidRequest(f"{self._model.name} is not an embedding model")
            with engine.reserve(request.request_id, 1) as place:
                ids = requests.read_embed(request, self._model)
                (vector,) = await engine.submit(place, [ids])
        return pb.EmbedResponse(embedding=vector, prompt_tokens=len(ids), embedding_dim=len(vector))

    async def HealthCheck(self, request: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        refusal = self._engine.refusal
        return pb.HealthCheckResponse(healthy=not refusal, message=refusal or "Healthy")

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        self._engine.abort(ids := set(request.request_ids))
        if self._exchange:
            self._exchange.outbox.abort(ids)
        return pb.AbortResponse()

    async def FlushCache(
        self, request: common.FlushCacheRequest, context: Context
    ) -> common.FlushCacheResponse:
        if not 0 <= request.timeout_s < math.inf:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "timeout_s must be a number from 0 up")
        deadline = time.monotonic() + request.timeout_s
        busy = "The cache is in use by running requests"
        while isinstance(self._engine, Engine) and not self._engine.flush():
            if not request.timeout_s:
                return common.FlushCacheResponse(success=False, message=busy)
            if time.monotonic() >= deadline:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, busy)
            await asyncio.sleep(FLUSH_RETRY_SECS)
        return common.FlushCacheResponse(success=True, message="The cache is empty")

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        return descriptions.model_info(self._model)

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        info = descriptions.server_info(self._model, time.monotonic() - self._started)
        info.pairing_protocol = self._exchange.protocol if self._exchange else ""
        return info

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        return descriptions.loads(self._model)

    async def GetTokenizer(
        self, request: common.GetTokenizerRequest, context: Context
    ) -> AsyncIterator[common.GetTokenizerChunk]:
        if self._bundle is None:
            self._bundle = asyncio.create_task(asyncio.to_thread(pack_bundle, self._model.checkpoint.folder))
        try:
            bundle = await asyncio.shield(self._bundle)
        except OSError as error:
            self._bundle = None
            await context.abort(grpc.StatusCode.INTERNAL, f"Cannot read the tokenizer's files: {error}")
        for chunk in bundle_chunks(bundle):
            yield chunk

    async def SubscribeKvEvents(self, request: common.SubscribeKvEventsRequest, context: Context) -> None:
        if not isinstance(engine := self._engine, Engine) or not engine.pool.caching:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "This worker has no prefix cache")
        if request.start_sequence_number:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "Past events are not kept; subscribe from 0")
        async with reporting(context):
            engine.check_open()
            with engine.feed.subscribe() as subscription:
                await context.send_initial_metadata(())
                for message in kv_events.snapshot_messages(subscription.take_snapshot()):
                    await context.write(message)
                while True:
                    await context.write(kv_events.batch_message(await subscription.next()))
