"""The Phi models' encoder input: a float thumbnail, then the tiles."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL.Image import Image

from herder.core.media import Dtype, Tensor
from herder.media.families.pixels import Pixels, Scale, plane, tiled
from herder.media.families.tensors import cast

# The cubic kernel's parameter in PyTorch, which made the training data. Pillow's is -0.5.
_SHARPNESS = -0.75


class OverviewAndTiles(Struct, frozen=True):
    """The overview is interpolated after normalizing and overshoots, so bytes cannot hold it."""

    overview: NDArray[np.float32]
    tiles: Pixels
    blanks: int
    """Tiles of zeros at the end."""

    @classmethod
    def of(cls, image: Image, side: int, scale: Scale, slots: int = 0) -> "OverviewAndTiles":
        """Blanks fill the tiles up to `slots`."""
        levels = np.stack([_bicubic(_bicubic(plane(image, c), side).T, side).T for c in range(3)])
        mean, std = (np.array(values)[:, None, None] for values in (scale.mean, scale.std))
        overview = ((levels * scale.factor - mean) / std).astype(np.float32)
        tiles = tiled([image], side, scale)
        return cls(overview, tiles, max(slots - tiles.shape[0], 0))

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1 + self.tiles.shape[0] + self.blanks, *self.overview.shape

    @property
    def nbytes(self) -> int:
        return self.overview.nbytes + self.tiles.nbytes

    def tensor(self, dtype: Dtype) -> Tensor:
        first = cast(self.overview, dtype).tobytes()
        parts = first, self.tiles.tensor(dtype).data, bytes(len(first) * self.blanks)
        return Tensor(dtype, self.shape, np.concatenate([np.frombuffer(p, np.uint8) for p in parts]).data)


def _bicubic(values: NDArray[np.uint8] | NDArray[np.float32], length: int) -> NDArray[np.float32]:
    """Along the first axis, from the four nearest rows: there is no antialiasing."""
    centres = (np.arange(length) + 0.5) * (len(values) / length) - 0.5
    result = np.zeros((length, values.shape[1]), np.float32)
    for offset in (-1, 0, 1, 2):
        rows = np.floor(centres) + offset
        gap = np.abs(centres - rows)
        near = ((_SHARPNESS + 2) * gap - (_SHARPNESS + 3)) * gap**2 + 1
        far = _SHARPNESS * (((gap - 5) * gap + 8) * gap - 4)
        weights = np.where(gap <= 1, near, far).astype(np.float32)
        result += values[rows.astype(int).clip(0, len(values) - 1)] * weights[:, None]
    return result
