"""The images of Phi-4-multimodal."""

import math

import numpy as np
from PIL.Image import Image, Resampling

from herder.core.errors import InvalidRequest
from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.overview import OverviewAndTiles
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import HALF, WHITE, Look, Size, fitted, grids, padded

_IMAGE, _AUDIO = "<|endoftext10|>", "<|endoftext11|>"
_SIDE, _PATCH = 448, 14
_ACROSS = _SIDE // _PATCH
_THINNEST = 10
# 16 rows of 16, a newline after each, and the separator.
_OVERVIEW_TOKENS = 273


class Phi4(Family):
    name = "Phi-4-multimodal"
    reserved = (_IMAGE, _AUDIO)

    def __init__(self, checkpoint: Checkpoint) -> None:
        # The checkpoint's `resample` is that of the overview alone.
        self._look = Look({**checkpoint.image, "resample": Resampling.BILINEAR}, HALF)
        self.anchors = {"image": Anchor(_IMAGE, _IMAGE, _IMAGE)}
        self.defaults = {"image": self._look.defaults(max_patches=checkpoint.image.get("dynamic_hd", 36))}

    def image(self, image: Image, options: Options) -> Features:
        columns, rows = _grid(image.size, 1 if options.detail == "low" else options.max_patches or 1)
        width, height = columns * _SIDE, rows * _SIDE
        size = fitted(image.size, (width, height), math.floor)
        if min(size) < _THINNEST:
            raise InvalidRequest(f"A {image.width}x{image.height} image is too thin for this model")
        canvas = padded(self._look.resize(image, size), (width, height), WHITE)
        filled_columns, filled_rows = (math.ceil(length / _PATCH) for length in size)
        mask = np.zeros((rows * _ACROSS, columns * _ACROSS))
        mask[:filled_rows, :filled_columns] = 1
        by_tile = mask.reshape(rows, _ACROSS, columns, _ACROSS).swapaxes(1, 2).reshape(-1, _ACROSS, _ACROSS)
        tokens = _OVERVIEW_TOKENS + math.ceil(filled_rows / 2) * (math.ceil(filled_columns / 2) + 1)
        return Features(
            encoder_input=OverviewAndTiles.of(canvas, _SIDE, self._look.scale(options)),
            encoder_key="input_image_embeds",
            expansion=Expansion(((_IMAGE, tokens),)),
            side_tensors={
                "image_attention_mask": side_tensor([[np.ones((_ACROSS, _ACROSS)), *by_tile]], "float32"),
                "image_sizes": side_tensor([[height, width]]),
                "num_img_tokens": side_tensor([tokens]),
            },
            cpu_keys=frozenset({"image_sizes", "num_img_tokens"}),
        )


def _grid(size: Size, most: int) -> Size:
    """Enough tiles to hold the image; failing that, the nearest shape, as large as it half fills."""
    width, height = size
    best = math.ceil(width / _SIDE), math.ceil(height / _SIDE)
    if math.prod(best) <= most:
        return best
    least = math.inf
    for columns, rows in grids(most):
        error = abs(width / height - columns / rows)
        if error < least or (error == least and 2 * width * height > _SIDE**2 * columns * rows):
            best, least = (columns, rows), error
    return best
