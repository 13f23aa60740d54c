"""Tensors and arrays in vLLM's msgpack form: `[dtype, shape, data]`, with the data inline or in a frame."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from herder.wire.tensors import Buffer

RAW_BYTES = 3
"""The extension type. 1 and 2 are pickles, which are never opened."""
INLINE_BYTES = 256
NUMPY_TYPES = MappingProxyType(
    {"float32": "<f4", "float16": "<f2", "int64": "<i8", "int32": "<i4", "uint32": "<u4", "uint8": "|u1"}
    | {name: name for name in ("<f2", "<f4", "<f8", "<i4", "<i8", "|u1", "|b1")}
    | {"bool": "|b1", "bfloat16": "<u2"}
)

Packed = tuple[str, Sequence[int], Ext | int]


def pack(dtype: str, shape: Sequence[int], data: Buffer, frames: list[Buffer]) -> Packed:
    """`frames` are those that follow the payload. Large data joins them, and so is not copied."""
    if len(data) <= INLINE_BYTES:
        return dtype, shape, Ext(RAW_BYTES, bytes(data))
    frames.append(data)
    return dtype, shape, len(frames)


def unpack(packed: Any, frames: Sequence[Buffer]) -> NDArray[Any]:
    """`frames` start with the payload. bfloat16 comes as its bits. Raises `ValueError` if it is malformed."""
    data: Any
    match packed:
        case [str(dtype), list(shape), Ext() as inline] if inline.code == RAW_BYTES:
            data = inline.data
        case [str(dtype), list(shape), int(index)] if 0 < index < len(frames):
            data = frames[index]
        case _:
            raise ValueError("an array is not [dtype, shape, data]")
    if dtype not in NUMPY_TYPES or not all(type(extent) is int and extent >= 0 for extent in shape):
        raise ValueError("an array has an unknown dtype, or no valid shape")
    values: NDArray[Any] = np.frombuffer(data, NUMPY_TYPES[dtype])
    if math.prod(shape) != values.size:
        raise ValueError("an array's bytes do not fit its shape")
    return values.reshape(shape)
