"""Herder's own service."""

import asyncio

import grpc
import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import InvalidRequest
from herder.wire import herder_service
from herder.worker.batcher import EncodingEngine
from herder.worker.handoff.exchange import Exchange
from herder.worker.media import Piece
from herder.worker.rpc import descriptions, media
from herder.worker.rpc.status import Context, reporting
from herder.worker.served import ServedModel


class OwnService:
    def __init__(self, model: ServedModel, exchange: Exchange | None) -> None:
        self._model = model
        self._exchange = exchange

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[object, bytes]] = {
            "GetCapabilities": grpc.unary_unary_rpc_method_handler(self._capabilities),
            "GetCounters": grpc.unary_unary_rpc_method_handler(self._counters),
            "Encode": grpc.unary_unary_rpc_method_handler(self._encode, pb.GenerateRequest.FromString),
            "Pull": grpc.stream_stream_rpc_method_handler(self._pull),
        }
        return grpc.method_handlers_generic_handler(herder_service.SERVICE, methods)

    async def _capabilities(self, request: object, context: Context) -> bytes:
        return descriptions.capabilities(self._model).encode()

    async def _counters(self, request: object, context: Context) -> bytes:
        model = self._model
        counters = dict(model.engine.counters) | model.model_counters()
        if model.vision:
            counters["pieces_encoded"] = model.vision.encoder.encoded_pieces
        if self._exchange:
            counters["handoffs_pending"] = len(self._exchange.outbox)
        return msgspec.json.encode(counters, order="sorted")

    async def _encode(self, request: pb.GenerateRequest, context: Context) -> bytes:
        model, exchange = self._model, self._exchange
        async with reporting(context):
            if not (isinstance(engine := model.engine, EncodingEngine) and exchange and model.vision):
                raise InvalidRequest("This worker was not started with --role encode")
            with engine.reserve(request.request_id, 1) as place:
                if len(items := await media.receive(request, model, place)) != 1:
                    raise InvalidRequest(f"Encode takes one item, not {len(items)}")
                await asyncio.to_thread(model.vision.encoder.check, item := items[0])
                pieces = await engine.submit(place, [Piece(item, index) for index in range(len(item.ranges))])
                where = exchange.offer_embeddings(request.request_id, item, pieces, context.peer())
        return msgspec.json.encode(where)

    async def _pull(self, requests: object, context: Context) -> None:
        async with reporting(context):
            if self._exchange is None:
                raise InvalidRequest("The worker was started with no --role, and keeps no handoffs")
            await self._exchange.holder.serve(context)
