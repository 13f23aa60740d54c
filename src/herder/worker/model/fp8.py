"""Weights as 8-bit floats (E4M3) with float32 scales. Activations keep the model's dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from herder.core.errors import SetupError

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
SCALES_TRIED = 4
"""They bring SmolLM2's predictions a fifth closer to full precision than one does. More add nothing."""
CPU_CHUNK_VALUES = 2**17
"""Widened at once, so that they are still in the core's cache when they are multiplied."""
GPU_CHUNK_VALUES = 2**25


def scale_block(config: Any) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the checkpoint's scales go by blocks.

    Refuses every quantization but FP8 weights.
    """
    if not (quantization := getattr(config, "quantization_config", None)):
        return None
    method = quantization.get("quant_method")
    if method in ("fp8", "fbgemm_fp8"):
        blocks = [quantization.get("weight_block_size")]
    elif method == "compressed-tensors":
        schemes = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
        for scheme in schemes:
            kind, strategy = f"{scheme.get('type')}{scheme.get('num_bits')}", scheme.get("strategy")
            if kind != "float8" or strategy not in ("tensor", "channel", "block"):
                raise SetupError(
                    f"Checkpoints with {method} weights of {kind} by {strategy} are not supported"
                )
        if quantization.get("transform_config"):
            raise SetupError(f"Checkpoints with a {method} transform_config are not supported")
        blocks = [scheme.get("block_structure") for scheme in schemes]
    else:
        raise SetupError(f"Checkpoints quantized with {method} are not supported; FP8 ones are")
    match [block for block in blocks if block]:
        case []:
            return None
        case [[int(rows), int(columns)] as first, *rest] if min(first) > 0 and rest == [first] * len(rest):
            return rows, columns
    raise SetupError(f"The FP8 block sizes {blocks} are not supported; one pair of rows and columns is")


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and for each row the scale that rounds it best, of a few within one octave."""
    rows = rows.float()
    least = rows.abs().amax(1, keepdim=True).div_(LARGEST).clamp_min_(torch.finfo(torch.float32).tiny)

    def rounded(scales: Tensor) -> Tensor:
        return (rows / scales).clamp_(-LARGEST, LARGEST).to(FP8)

    tried = torch.stack([least * 2 ** (step / SCALES_TRIED) for step in range(SCALES_TRIED)])
    errors = [dequantize(rounded(each), each, 1).sub_(rows).norm(dim=1, keepdim=True) for each in tried]
    scales = tried.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
    return rounded(scales), scales


def dequantize(values: Tensor, scales: Tensor, width: int) -> Tensor:
    """Each column of `scales` covers `width` columns of `values`."""
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(width, 1)[:, : values.shape[1]]
    if values.is_cpu:
        # PyTorch converts FP8 one value at a time. Moved into a float16's bits, a value is 256 times smaller.
        halves = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return halves.view(torch.float16).float().mul_(scales * 256)
    return values.float().mul_(scales)


class Fp8Linear:
    def __init__(self, values: Tensor, scales: Tensor, width: int, bias: Tensor | None) -> None:
        rows = max(1, (CPU_CHUNK_VALUES if values.is_cpu else GPU_CHUNK_VALUES) // values.shape[1])
        self._chunks = list(zip(values.split(rows), scales.split(rows), strict=True))
        self._width = width
        self._bias = bias

    def __call__(self, states: Tensor) -> Tensor:
        parts = [linear(states, dequantize(*chunk, self._width).to(states.dtype)) for chunk in self._chunks]
        output = torch.cat(parts, dim=1)
        return output if self._bias is None else output.add_(self._bias)
