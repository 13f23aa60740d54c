"""Llama 4: the tiles of the tightest canvas, then the whole image as one more."""

import math
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.pixels import tiled
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import HALF, Look, Size, fitted, grids, padded

_IMAGE, _PATCH, _START, _END = "<|image|>", "<|patch|>", "<|image_start|>", "<|image_end|>"
_NEXT_TILE, _NEXT_ROW = "<|tile_x_separator|>", "<|tile_y_separator|>"


class Llama4(Family):
    name = "Llama 4"
    reserved = (_IMAGE, _PATCH, _START, _END, _NEXT_TILE, _NEXT_ROW)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, vision = checkpoint.image, checkpoint.model.get("vision_config", {})
        self._look = Look(config, HALF, Resampling.BILINEAR)
        self._side = int(config.get("size", {}).get("height", 336))
        self._enlarges = bool(config.get("resize_to_max_canvas"))
        across = self._side // vision.get("patch_size", 14)
        self._tokens = int(across**2 // round(vision.get("pixel_shuffle_ratio", 0.5) ** -2))
        self.anchors = {"image": Anchor(_IMAGE, _PATCH, _IMAGE)}
        self.defaults = {"image": self._look.defaults(max_patches=config.get("max_patches", 16))}

    def image(self, image: Image, options: Options) -> Features:
        side = self._side
        columns, rows = self._grid(image.size, 1 if options.detail == "low" else options.max_patches or 1)
        canvas = (columns * side, rows * side)
        box = self._room(image.width, canvas[0]), self._room(image.height, canvas[1])
        width, height = fitted(image.size, box, math.floor)
        views = [padded(self._look.resize(image, (int(width), int(height))), canvas)]
        grid: list[tuple[str, int]] = []
        if rows * columns > 1:
            views.append(self._look.resize(image, (side, side)))
            row = [(_PATCH, self._tokens), (_NEXT_TILE, 1)] * columns
            grid = [*row[:-1], (_NEXT_ROW, 1)] * rows
        pixels = tiled(views, side, self._look.scale(options))
        sides = {
            "aspect_ratios": side_tensor([[rows, columns]]),
            "patches_per_image": side_tensor([pixels.shape[0]]),
        }
        return Features(
            encoder_input=pixels,
            expansion=Expansion(((_START, 1), *grid, (_IMAGE, 1), (_PATCH, self._tokens), (_END, 1))),
            flat=True,
            side_tensors=sides,
            cpu_keys=frozenset(sides),
        )

    def _room(self, length: int, canvas: int) -> Any:
        """The reference scales to a canvas's side in single precision, which can cost the other a pixel."""
        wanted = max(length, self._side)
        return np.float32(canvas) if self._enlarges or canvas < wanted else wanted

    def _grid(self, size: Size, most: int) -> Size:
        """The grid that enlarges the image least, or failing that shrinks it least; then the smallest."""
        scales = {
            (columns, rows): min(columns * self._side / size[0], rows * self._side / size[1])
            for columns, rows in grids(most)
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self._enlarges else max(scales.values())
        return next(grid for grid, scale in scales.items() if scale == best)
