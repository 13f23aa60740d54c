"""Matrix products, with each weight in the layout that its device multiplies fastest.

On a CPU, a decoding step is bound by reading the weights from memory, and PyTorch's plain product copies
them into tiles at every call once it has more than a few rows.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]
"""From [tokens, inputs] to a new tensor of [tokens, outputs]."""
CHECKED_ROWS = 512


def dense_linear(weight: Tensor, bias: Tensor | None, shared: bool = False) -> Linear:
    """Takes the weight over, unless it is `shared`: packing it would then make a second copy."""
    if weight.is_cpu and weight.dtype == torch.float32 and not shared:
        if scale := _exact_half_scale(weight):
            return HalfStored(weight, bias, scale)
        if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            return Tiled(weight, bias)
    return partial(linear, weight=weight, bias=bias)


class HalfStored:
    """Float32 arithmetic on a float32 weight that 16 bits hold exactly, as in most checkpoints. FBGEMM widens
    it in registers, so half as many bytes are read."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float) -> None:
        scaled_bias = None if bias is None else bias * scale
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.mul_(scale), scaled_bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._unscale = torch.tensor(1 / scale)

    def __call__(self, states: Tensor) -> Tensor:
        output: Tensor = self._multiply(states, self._packed)
        return output.mul_(self._unscale)


class Tiled:
    """In oneDNN's own layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
        self._multiply = torch.ops.mkldnn._linear_pointwise.default
        self._bias = bias

    def __call__(self, states: Tensor) -> Tensor:
        output: Tensor = self._multiply(states, self._packed, self._bias, "none", [], "")
        return output


def _exact_half_scale(weight: Tensor) -> float | None:
    """A power of two that makes every value a float16 with no rounding, if FBGEMM is there to use it."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    largest = float(torch.linalg.vector_norm(weight, math.inf))
    if not 2**-16 < largest < 2**16 or not hasattr(torch.ops.quantized, "linear_dynamic_fp16"):
        return None
    scale = 2.0 ** (15 - math.frexp(largest)[1])
    scaled = (rows * scale for rows in weight.split(CHECKED_ROWS))
    return scale if all(rows.half().float().equal(rows) for rows in scaled) else None
