"""Finds the service that a gRPC worker speaks. An adapter is imported only once a worker needs it."""

import asyncio
from importlib import import_module
from types import MappingProxyType
from typing import NamedTuple

from herder.core.errors import WorkerError
from herder.engines.base import Engine, Target, with_key
from herder.engines.failures import WorkerErrors
from herder.net.grpc import Code, GrpcChannel, GrpcError
from herder.wire.sender import TensorSender


class Service(NamedTuple):
    name: str
    module: str
    adapter: str


SERVICES = MappingProxyType(
    {
        "vllm": Service("vllm.grpc.engine.VllmEngine", "vllm.engine", "VllmGrpc"),
        "sglang": Service("sglang.grpc.scheduler.SglangScheduler", "sglang", "SglangGrpc"),
        "tokenspeed": Service(
            "tokenspeed.grpc.scheduler.TokenSpeedScheduler", "tokenspeed.engine", "TokenSpeedGrpc"
        ),
        "trtllm": Service("trtllm.TrtllmService", "trtllm", "TrtllmGrpc"),
        "mlx": Service("mlx.grpc.engine.MlxEngine", "mlx", "MlxGrpc"),
    }
)
SHOWN_AS = MappingProxyType({"herder": "vllm", "unknown": ""})
"""Further names that `/workers` shows, and that an operator may therefore send back."""


async def adapter_for(channel: GrpcChannel, target: Target, tensors: TensorSender) -> Engine:
    said = (target.runtime or "").strip().lower()
    stated = SHOWN_AS.get(said, said)
    runtime = await _runtime_of(channel, target, first=stated)
    if stated and stated != runtime:
        raise WorkerError(f"The worker's runtime_type is {target.runtime!r}, but it answers as {runtime}")
    service = SERVICES[runtime]
    module = await asyncio.to_thread(import_module, f"{__package__}.{service.module}")
    engine: Engine = getattr(module, service.adapter)(channel, target, tensors)
    return engine


async def _runtime_of(channel: GrpcChannel, target: Target, first: str) -> str:
    """It asks for the model, since some engines generate a token for a health check."""
    metadata = with_key({}, target.api_key)
    for runtime in sorted(SERVICES, key=lambda each: each != first):
        with WorkerErrors():
            try:
                await channel.unary(f"/{SERVICES[runtime].name}/GetModelInfo", b"", metadata)
                return runtime
            except GrpcError as error:
                if error.code is not Code.UNIMPLEMENTED:
                    raise
    raise WorkerError(f"The worker speaks gRPC, but has the service of none of {', '.join(SERVICES)}")
