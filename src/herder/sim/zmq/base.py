from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from herder.sim.answer import Answer, Limits
from herder.sim.backend import Backend
from herder.sim.script import SimCall
from herder.wire.tensors import Buffer


class Fatal(Exception):
    """The engine reads no further request."""


class Output(NamedTuple):
    call: SimCall
    position: int
    ids: Sequence[int]
    finished: Answer | None


class Codec(ABC):
    """One engine's messages."""

    def __init__(self, backend: Backend, rank: int) -> None:
        self.backend = backend
        self.spec = backend.spec
        self.rank = rank

    def ready(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "max_model_len": spec.context_length,
            "num_gpu_blocks": spec.engine.cache_blocks,
            "dtype": "bfloat16" if spec.media.dtype == "uint8" else spec.media.dtype,
            "world_size": 1,
            "data_parallel_size": spec.ranks,
            "data_parallel_rank": self.rank,
            "dp_stats_address": None,
            "tensor_parallel_size": 1,
            "pipeline_parallel_size": 1,
            "decode_context_parallel_size": 1,
            "max_num_seqs": spec.engine.max_running or 2**16,
            "max_num_batched_tokens": 8192,
            "instance_id": self.backend.station.engine_id,
            "kv_cache_size_tokens": spec.engine.cache_blocks * spec.engine.block_size,
        }

    @abstractmethod
    def read_add(self, call: SimCall, frames: list[bytes]) -> bool:
        """Fills the call in. Returns False if the engine drops the message."""

    @abstractmethod
    def limits(self, call: SimCall) -> Limits: ...

    @abstractmethod
    def step(self, outputs: Sequence[Output]) -> list[Buffer]: ...

    def utility(self, payload: bytes) -> bytes | None:
        return None
