"""Herder's own gRPC service, for what vLLM's cannot carry. A worker without it lacks these capabilities.

Messages are JSON unless noted, and unknown fields are ignored, so either end may be newer.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self, get_args

import msgspec

from herder.core.handoff import Role
from herder.core.media import Modality
from herder.core.request import Beams, ConstraintKind

if TYPE_CHECKING:
    import grpc

SERVICE = "herder.v1.Worker"
GET_CAPABILITIES = f"/{SERVICE}/GetCapabilities"
"""Unary. The request is empty and the reply is a `WorkerCapabilities`."""
GET_COUNTERS = f"/{SERVICE}/GetCounters"
"""Unary. The request is empty and the reply maps names to integers."""
ENCODE = f"/{SERVICE}/Encode"
"""Unary. The request is vLLM's `GenerateRequest` with one item, and the reply the `Rendezvous` at which its
embeddings wait. vLLM's `Abort` frees them."""
PULL = f"/{SERVICE}/Pull"
"""A stream each way, by which one worker takes a KV cache or embeddings from another."""
EMBEDDINGS_KEY = "remote_embeddings"
"""In a prefill job's `kv_transfer_params`: a `Rendezvous` for each item, in prompt order."""
OPTIONS_KEY = "herder-options"
"""In the metadata of a Generate call: its `Options`."""
PULL_LABEL = "supports_rdma_pull"
MAX_MESSAGE_BYTES = 256 * 2**20
"""What the built-in engine takes."""
PROTOBUF_MAX_BYTES = 2**31 - 1


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    filtered_logprobs: bool = False
    beams: Beams | None = None
    """The reply is then one `complete` for each result, the best first."""


class WorkerCapabilities(msgspec.Struct, frozen=True, kw_only=True):
    runtime: str = "herder"
    generates: bool = True
    embeds: bool = False
    constraints: frozenset[str] = frozenset()
    """Named as the fields of the `constraint` choice in vLLM's `SamplingParams`."""
    prompt_logprobs: bool = False
    filtered_logprobs: bool = False
    searches_beams: bool = False
    cache_events: bool = False
    block_size: int | None = None
    supports_rdma_pull: bool = False
    max_message_bytes: int = MAX_MESSAGE_BYTES
    role: Role | None = None
    """Set if it was started for one part of a split deployment."""
    encodes: frozenset[Modality] = frozenset()
    takes_embeddings: bool = False

    @classmethod
    def of_vllm(cls, generates: bool, supports_rdma_pull: bool = False) -> Self:
        return cls(
            runtime="vllm",
            generates=generates,
            embeds=not generates,
            constraints=frozenset(get_args(ConstraintKind)),
            prompt_logprobs=True,
            cache_events=True,
            supports_rdma_pull=supports_rdma_pull,
            max_message_bytes=PROTOBUF_MAX_BYTES,
        )

    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="deterministic")

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `msgspec.DecodeError` on anything but such a message."""
        return msgspec.json.decode(data, type=cls)


def capabilities_handler(describe: Callable[[], Awaitable[WorkerCapabilities]]) -> "grpc.GenericRpcHandler":
    """The service, for a `grpc.aio` server that implements nothing else of it."""
    import grpc

    async def answer(request: bytes, context: object) -> bytes:
        return (await describe()).encode()

    return grpc.method_handlers_generic_handler(
        SERVICE, {"GetCapabilities": grpc.unary_unary_rpc_method_handler(answer)}
    )
