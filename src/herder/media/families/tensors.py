"""NumPy arrays as the tensors that engines are sent."""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from herder.core.errors import Unsupported
from herder.core.media import Dtype, Tensor


def cast(values: NDArray[np.float32], dtype: Dtype) -> NDArray[np.generic]:
    """NumPy has no bfloat16, so those come as their bits, rounded to nearest even."""
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")
    if dtype in ("float32", "float16"):
        return values.astype(dtype, copy=False)
    raise Unsupported(f"The worker asks for {dtype} encoder inputs, which this model's media do not have")


def as_tensor(array: NDArray[np.generic], dtype: Dtype, shape: tuple[int, ...]) -> Tensor:
    return Tensor(dtype, shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data.toreadonly())


def side_tensor(values: ArrayLike, dtype: Dtype = "int64") -> Tensor:
    """It holds bytes, since a view cannot be pickled."""
    array = np.asarray(values, dtype)
    return Tensor(dtype, array.shape, array.tobytes())


class Floats(Struct, frozen=True):
    """An encoder input that bytes cannot hold exactly."""

    values: NDArray[np.float32]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def tensor(self, dtype: Dtype) -> Tensor:
        return as_tensor(cast(self.values, dtype), dtype, self.shape)
