"""Finds the service that a gRPC worker speaks."""

from herder.engines.base import Engine, Target
from herder.engines.grpc.vllm.engine import VllmGrpc
from herder.net.grpc import GrpcChannel
from herder.wire.sender import TensorSender


async def adapter_for(channel: GrpcChannel, target: Target, tensors: TensorSender) -> Engine:
    return VllmGrpc(channel, target, tensors)
