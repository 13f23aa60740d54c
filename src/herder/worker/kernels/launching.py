"""Launches the Triton programs with fixed settings. What one does not cover goes to its reference."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from herder.worker.kernels import programs
from herder.worker.kernels.reference import NO_EXPERT, Kernels

MAX_HEAD_SIZE = 256
CONTEXT_TILE = 64
EXPERT_TILE = 1024
WARPS = 4
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class TritonKernels(Kernels):
    def __init__(self) -> None:
        self._launches: Counter[str] = Counter()

    def counters(self) -> dict[str, int]:
        return dict(self._launches)

    def normalize_heads(self, heads: Tensor, weights: Tensor, eps: float) -> Tensor:
        if not _covers([heads], [weights]):
            return super().normalize_heads(heads, weights, eps)
        tokens, count, size = heads.shape
        target = heads.new_empty(heads.shape)
        arguments = heads, weights, target, heads.stride(0), eps
        self._launch(programs.normalize_heads, (tokens, count), *arguments, size, next_power_of_2(size))
        return target

    def rotate_and_store(
        self,
        query_key: Tensor,
        value: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
    ) -> Tensor:
        if not _covers([query_key, value], [cos, sin, keys, values, slots]):
            return super().rotate_and_store(query_key, value, cos, sin, keys, values, slots)
        tokens, count, size = query_key.shape
        queries = query_key.new_empty(tokens, count - keys.shape[1], size)
        arguments = query_key, value, cos, sin, queries, keys, values, slots
        strides = query_key.stride(0), value.stride(0)
        self._launch(
            programs.rotate_and_store, (tokens, count), *arguments, *strides, **_sizes(queries, keys)
        )
        return queries

    def attend_decoding(
        self, queries: Tensor, keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor | None
    ) -> Tensor:
        if not _covers([queries], [keys, values, slots, mask]):
            return super().attend_decoding(queries, keys, values, slots, mask)
        tokens, count, size = queries.shape
        target = queries.new_empty(queries.shape)
        arguments = queries, keys, values, slots, mask, target, queries.stride(0), slots.shape[1], size**-0.5
        constants = _sizes(queries, keys) | {"MASKED": mask is not None, "TILE": CONTEXT_TILE}
        self._launch(programs.attend_decoding, (tokens, count), *arguments, **constants)
        return target

    def localize_experts(self, ids: Tensor, held: range) -> Tensor:
        if not (count := ids.numel()) or not ids.is_contiguous():
            return super().localize_experts(ids, held)
        target = torch.empty_like(ids)
        arguments = ids, target, count, held.start, held.stop, NO_EXPERT, EXPERT_TILE
        self._launch(programs.localize_experts, (cdiv(count, EXPERT_TILE),), *arguments)
        return target

    def _launch(self, program: Any, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
        self._launches[f"{program.fn.__name__}_launches"] += 1
        # Triton launches on the thread's current GPU, wherever the tensors are.
        with torch.cuda.device_of(arguments[0]):
            program[grid](*arguments, **constants, num_warps=WARPS)


def _covers(heads: list[Tensor], contiguous: list[Tensor | None]) -> bool:
    tokens, _, size = heads[0].shape
    return (
        tokens > 0
        and size <= MAX_HEAD_SIZE
        and heads[0].dtype in DTYPES
        and all(each[0].is_contiguous() for each in heads)
        and all(each is None or each.is_contiguous() for each in contiguous)
    )


def _sizes(queries: Tensor, keys: Tensor) -> dict[str, int]:
    _, heads, size = queries.shape
    return {"HEADS": heads, "KV_HEADS": keys.shape[1], "SIZE": size, "LANES": next_power_of_2(size)}
