"""Turns stored tensors into a model's weights. Each is read once, in chunks, into its final place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from herder.worker.model.fp8 import FP8, Fp8Linear, dequantize, quantize
from herder.worker.model.linear import Linear, dense_linear
from herder.worker.model.shards import Shards, Stored

SCALE_SUFFIXES = ("_scale_inv", "_scale")
"""Despite the first one's name, values are multiplied by either."""


@dataclass(frozen=True)
class Matrix:
    stored: Stored
    scales: Tensor | None = None
    """If it is stored as FP8: [rows, groups of columns]."""


class WeightReader:
    def __init__(
        self,
        shards: Shards,
        device: torch.device,
        dtype: torch.dtype,
        to_fp8: bool,
        block: tuple[int, int] | None,
    ) -> None:
        self.shards = shards
        self.device = device
        self.dtype = dtype
        self._to_fp8 = to_fp8
        self._block = block
        self._width = block[1] if block else 1

    def matrix(self, name: str, shape: tuple[int, ...], index: int | None = None) -> Matrix:
        """With `index`, one of a stack of matrices."""
        stored = self.shards.find(name, shape)
        stored = stored if index is None else stored[index]
        if stored.dtype != FP8:
            return Matrix(stored)
        names = [name + suffix for suffix in SCALE_SUFFIXES]
        scales = self.shards.find(next((each for each in names if each in self.shards), names[-1]))
        if index is not None and scales.shape[:1] == shape[:1]:
            scales = scales[index]
        return Matrix(stored, self._by_row(scales, stored))

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.join([self.matrix(name, shape)], self.dtype)

    def linear(self, parts: list[Matrix], bias: Tensor | None = None) -> Linear:
        """One projection, whose output is those of the parts side by side."""
        if not self._to_fp8 and any(part.scales is None for part in parts):
            return dense_linear(self.join(parts, self.dtype), bias)
        values = self._allocate(parts, FP8)
        groups = max(1 if part.scales is None else part.scales.shape[1] for part in parts)
        scales = torch.empty(len(values), groups, device=self.device)
        for rows, chunk, given in _chunks(parts):
            values[rows], scales[rows] = quantize(chunk) if given is None else (chunk, given)
        return Fp8Linear(values, scales, self._width, bias)

    def join(self, parts: list[Matrix], dtype: torch.dtype) -> Tensor:
        joined = self._allocate(parts, dtype)
        for rows, chunk, scales in _chunks(parts):
            joined[rows] = chunk if scales is None else dequantize(chunk, scales, self._width)
        return joined

    def _allocate(self, parts: list[Matrix], dtype: torch.dtype) -> Tensor:
        rows = sum(part.stored.shape[0] for part in parts)
        return torch.empty(rows, *parts[0].stored.shape[1:], dtype=dtype, device=self.device)

    def _by_row(self, scales: Stored, values: Stored) -> Tensor:
        if len(values.shape) == 2:
            rows, columns = values.shape
            block = self._block
            if block and scales.shape == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
                return scales.read().float().repeat_interleave(block[0], 0)[:rows]
            if scales.shape in ((), (1,), (1, 1), (rows,), (rows, 1)):
                return scales.read().float().view(-1, 1).expand(rows, 1)
        raise self.shards.refusal(
            f"has {scales.name} in the shape {list(scales.shape)}, "
            f"which does not fit a weight of {list(values.shape)}"
        )


def _chunks(parts: list[Matrix]) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each chunk's rows among those of all the parts, its values and its scales."""
    firsts = accumulate((part.stored.shape[0] for part in parts), initial=0)
    for first, part in zip(firsts, parts, strict=False):
        for rows, chunk in part.stored.chunks():
            scales = None if part.scales is None else part.scales[rows]
            yield slice(first + rows.start, first + rows.stop), chunk, scales
