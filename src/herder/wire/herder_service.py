"""Herder's own gRPC service, for what vLLM's cannot carry. A worker without it lacks these capabilities.

Messages are JSON, and unknown fields are ignored, so either end may be the newer release.
"""

from typing import Self

import msgspec

SERVICE = "herder.v1.Worker"
GET_CAPABILITIES = f"/{SERVICE}/GetCapabilities"
"""Unary. The request is empty and the reply is a `WorkerCapabilities`."""


class WorkerCapabilities(msgspec.Struct, frozen=True, kw_only=True):
    runtime: str = "herder"
    generates: bool = True
    embeds: bool = False
    constraints: frozenset[str] = frozenset()
    """Named as the fields of the `constraint` choice in vLLM's `SamplingParams`."""
    prompt_logprobs: bool = False
    cache_events: bool = False
    block_size: int | None = None
    supports_rdma_pull: bool = False

    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="deterministic")

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `msgspec.DecodeError` on anything but such a message."""
        return msgspec.json.decode(data, type=cls)
