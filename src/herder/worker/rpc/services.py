"""Starts and stops an engine together with its three services: vLLM's, Herder's and `grpc.health.v1`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import add_VllmEngineServicer_to_server

from herder.wire import herder_service
from herder.worker.handoff.exchange import Exchange
from herder.worker.rpc.listener import Listener
from herder.worker.rpc.own import OwnService
from herder.worker.rpc.status import Context
from herder.worker.rpc.vllm import VllmService
from herder.worker.served import ServedModel
from herder.worker.stepper import Stepper

FAREWELL_SECS = 1
"""How long failed calls get to send their status before the connections close."""
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3
HEALTH_SERVICES = ("", "vllm.grpc.engine.VllmEngine", herder_service.SERVICE)


@asynccontextmanager
async def serving(listener: Listener, model: ServedModel, grace_secs: float = 0) -> AsyncIterator[None]:
    engine, server = model.engine, listener.server
    exchange = None if model.roles.role == "regular" else Exchange(model, listener.url)
    add_VllmEngineServicer_to_server(VllmService(model, exchange), server)  # type: ignore[no-untyped-call]
    server.add_generic_rpc_handlers((OwnService(model, exchange).handler(), _health_service(engine)))
    steps = asyncio.create_task(engine.run())
    try:
        await server.start()
        yield
        engine.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(engine.idle.wait(), grace_secs)
    finally:
        steps.cancel()
        await asyncio.wait([steps])
        await server.stop(FAREWELL_SECS)
        if exchange:
            await exchange.close()
        if model.vision:
            model.vision.receiver.close()


def _health_service(engine: Stepper) -> grpc.GenericRpcHandler:
    """Its two messages have one field each, and are the same bytes as protobuf's wrappers."""

    async def check(request: StringValue, context: Context) -> Int32Value:
        if request.value not in HEALTH_SERVICES:
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service")
        return Int32Value(value=NOT_SERVING if engine.refusal else SERVING)

    async def watch(request: StringValue, context: Context) -> AsyncIterator[Int32Value]:
        known = request.value in HEALTH_SERVICES
        if not engine.refusal:
            yield Int32Value(value=SERVING if known else SERVICE_UNKNOWN)
        await engine.closed.wait()
        yield Int32Value(value=NOT_SERVING if known else SERVICE_UNKNOWN)

    codec = StringValue.FromString, Int32Value.SerializeToString
    methods: dict[str, grpc.RpcMethodHandler[StringValue, Int32Value]] = {
        "Check": grpc.unary_unary_rpc_method_handler(check, *codec),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *codec),
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
