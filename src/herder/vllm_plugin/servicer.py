"""Stands in front of vLLM's servicer, and hands it pulled tensors as if they had come inline."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as stubs

from herder.settings.transport import TransportSettings
from herder.wire.batches import batches_of
from herder.wire.herder_service import WorkerCapabilities, capabilities_handler
from herder.wire.receiver import TensorReceiver
from herder.wire.shm import TransferFailed
from herder.wire.tensors import BadTensor, Buffer


class PullingServicer:
    def __init__(self, servicer: Any, receiver: TensorReceiver) -> None:
        self._servicer = servicer
        self._receiver = receiver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._servicer, name)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> AsyncIterator[pb.GenerateResponse]:
        try:
            for batch in batches_of(request):
                for tensor in (batch.pixel_values, *batch.model_specific_tensors.values()):
                    if tensor.HasField("remote"):
                        await asyncio.to_thread(_make_inline, tensor, await self._receiver.pull(tensor))
        except BadTensor as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, error.message)
        except TransferFailed as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.message)
        async with aclosing(self._servicer.Generate(request, context)) as responses:
            async for response in responses:
                yield response

    async def capabilities(self) -> WorkerCapabilities:
        model = await self._servicer.GetModelInfo(pb.GetModelInfoRequest(), None)
        return WorkerCapabilities.of_vllm(model.is_generation, self._receiver.supports_rdma_pull)


def _make_inline(tensor: pb.TensorData, data: Buffer) -> None:
    tensor.inline = bytes(data)


class _Registration:
    def __init__(self, original: Any, settings: TransportSettings) -> None:
        self._original = original
        self._settings = settings

    def __call__(self, servicer: Any, server: grpc.aio.Server) -> None:
        pulling = PullingServicer(servicer, TensorReceiver(self._settings))
        self._original(pulling, server)
        server.add_generic_rpc_handlers([capabilities_handler(pulling.capabilities)])


def install(settings: TransportSettings) -> None:
    """vLLM has no hook for its gRPC server, but this one function sees both the servicer and the server."""
    register: Any = stubs.add_VllmEngineServicer_to_server
    if not isinstance(register, _Registration):
        stubs.add_VllmEngineServicer_to_server = _Registration(register, settings)
