"""The tensor codec: little-endian bytes in C order, with a shape and a dtype beside them."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

from herder.core.errors import InvalidRequest
from herder.core.media import Dtype, Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

WIDTHS = MappingProxyType({"float32": 4, "float16": 2, "bfloat16": 2, "uint8": 1, "uint32": 4, "int64": 8})
MAX_DIMENSIONS = 8
MAX_EXTENT = 2**32 - 1
MAX_TENSOR_BYTES = 16 * 2**30

Buffer = bytes | memoryview


class BadTensor(InvalidRequest):
    """The message contradicts itself. No other path or worker would do better."""


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    """Checks a description before any memory is spent on it."""
    if dtype not in WIDTHS:
        raise BadTensor(f"A tensor has the dtype {dtype[:40]!r}; it must be one of {', '.join(WIDTHS)}")
    if len(shape) > MAX_DIMENSIONS:
        raise BadTensor(f"A tensor has {len(shape)} dimensions; at most {MAX_DIMENSIONS} are allowed")
    # Strides overflow in an empty tensor too, so its other axes count.
    spanned = math.prod(extent or 1 for extent in shape) * WIDTHS[dtype]
    if spanned > MAX_TENSOR_BYTES or not all(0 <= extent <= MAX_EXTENT for extent in shape):
        raise BadTensor(f"A tensor's shape {list(shape)} is negative or over {MAX_TENSOR_BYTES} bytes")
    return spanned if all(shape) else 0


def check_size(dtype: str, shape: Sequence[int], size: int) -> None:
    if size != (expected := byte_size(dtype, shape)):
        raise BadTensor(f"A {dtype} tensor of shape {list(shape)} has {size} bytes, not {expected}")


def checked(dtype: str, shape: Sequence[int], data: Buffer) -> Tensor:
    check_size(dtype, shape, len(data))
    return Tensor(cast(Dtype, dtype), tuple(shape), data)


def rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A slice of the leading axis, without a copy."""
    row = byte_size(tensor.dtype, tensor.shape[1:])
    data = memoryview(tensor.data)[start * row : stop * row]
    return Tensor(tensor.dtype, (stop - start, *tensor.shape[1:]), data)


def joined_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Of tensors that are joined along the leading axis, once the others are padded to the largest."""
    if len({len(shape) for shape in shapes}) != 1 or not shapes[0]:
        raise BadTensor(f"Tensors of the shapes {[list(shape) for shape in shapes]} cannot be joined")
    leading, *others = zip(*shapes, strict=True)
    return (sum(leading), *map(max, others))


def padded(tensor: Tensor, trailing: tuple[int, ...]) -> Tensor:
    """With zeros at the end of each axis but the first."""
    if tensor.shape[1:] == trailing:
        return tensor
    import numpy as np

    shape = (tensor.shape[0], *trailing)
    data = np.zeros(byte_size(tensor.dtype, shape), np.uint8)
    bits = f"<u{WIDTHS[tensor.dtype]}"
    corner = tuple(map(slice, tensor.shape))
    data.view(bits).reshape(shape)[corner] = np.frombuffer(tensor.data, bits).reshape(tensor.shape)
    return Tensor(tensor.dtype, shape, data.data)


def to_array(tensor: Tensor) -> "NDArray[Any]":
    """A view, except that bfloat16, which NumPy lacks, is widened to float32."""
    import numpy as np

    if tensor.dtype == "bfloat16":
        widened: NDArray[np.uint32] = np.frombuffer(tensor.data, "<u2").astype("<u4") << 16
        return widened.view("<f4").reshape(tensor.shape)
    return np.frombuffer(tensor.data, np.dtype(tensor.dtype).newbyteorder("<")).reshape(tensor.shape)
