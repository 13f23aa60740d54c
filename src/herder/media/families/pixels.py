"""Pixels stay bytes until a worker is chosen; lookup tables then give them its dtype."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL.Image import Image

from herder.core.errors import Unsupported
from herder.core.media import Dtype, Tensor
from herder.media.families.tensors import as_tensor, cast

# Values converted at a time: few enough to stay in the CPU's cache.
_CHUNK = 1 << 18


class Scale(Struct, frozen=True):
    """A byte becomes `(byte * factor - mean) / std`."""

    factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    overridden: bool = False

    def table(self) -> NDArray[np.float32]:
        """`[3, 256]`."""
        levels = (np.arange(256) * self.factor).astype(np.float32)
        mean, std = (np.array(values, np.float32)[:, None] for values in (self.mean, self.std))
        return (levels - mean) / std


class Pixels(Struct, frozen=True):
    values: NDArray[np.uint8]
    """`[rows, 3, n]`, contiguous. A row is a patch or a tile."""
    shape: tuple[int, ...]
    scale: Scale
    copies: int = 1
    """How often each row's channel is repeated: a still image fills a temporal patch."""

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def tensor(self, dtype: Dtype) -> Tensor:
        if dtype != "uint8":
            return as_tensor(self._looked_up(dtype), dtype, self.shape)
        if self.scale.overridden:
            raise Unsupported(
                "`image_mean` and `image_std` cannot be overridden: the worker normalizes pixels itself",
                param="mm_processor_kwargs",
            )
        if self.copies == 1:
            return as_tensor(self.values, dtype, self.shape)
        rows, _, n = self.values.shape
        repeated = np.empty((rows, 3, self.copies, n), np.uint8)
        repeated[...] = self.values[:, :, None]
        return as_tensor(repeated, dtype, self.shape)

    def _looked_up(self, dtype: Dtype) -> NDArray[np.generic]:
        tables, values = cast(self.scale.table(), dtype), self.values
        if values.shape[2] % 2 == 0 and values.size > _CHUNK:
            tables, values = _for_pairs(tables), values.view("<u2")
        rows, _, n = values.shape
        result = np.empty((rows, 3, self.copies, n), tables.dtype)
        step = max(1, _CHUNK // (3 * n))
        starts = np.arange(3)[:, None] * tables.shape[1]
        for row in range(0, rows, step):
            found = tables.reshape(-1).take(values[row : row + step] + starts, mode="wrap")
            result[row : row + step] = found[:, :, None]
        return result


def _for_pairs(tables: NDArray[np.generic]) -> NDArray[np.generic]:
    """Tables that convert two neighbouring bytes with one lookup."""
    pairs = np.empty((3, 256, 256, 2), tables.dtype)
    pairs[..., 0] = tables[:, None, :]
    pairs[..., 1] = tables[:, :, None]
    return pairs.reshape(3, -1).view(f"<u{2 * tables.itemsize}")


def plane(image: Image, channel: int) -> NDArray[np.uint8]:
    """Pillow packs a band in small steps, so other threads get the GIL meanwhile."""
    return np.frombuffer(image.tobytes("raw", "RGB"[channel]), np.uint8).reshape(image.height, image.width)


def tiles(image: Image, height: int, width: int) -> NDArray[np.uint8]:
    """`[count, 3, height * width]`, row by row."""
    rows, columns = image.height // height, image.width // width
    result = np.empty((rows, columns, 3, height, width), np.uint8)
    for channel in range(3):
        result[:, :, channel] = plane(image, channel).reshape(rows, height, columns, width).swapaxes(1, 2)
    return result.reshape(-1, 3, height * width)


def tiled(images: Sequence[Image], side: int, scale: Scale, *, batched: bool = False) -> Pixels:
    """The square tiles of each image in turn: `[count, 3, side, side]`, or with a leading 1 if `batched`."""
    values = np.concatenate([tiles(image, side, side) for image in images])
    shape = (len(values), 3, side, side)
    return Pixels(values, (1, *shape) if batched else shape, scale)


def whole(image: Image, scale: Scale) -> Pixels:
    return Pixels(tiles(image, image.height, image.width), (1, 3, image.height, image.width), scale)


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
