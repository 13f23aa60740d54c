"""LLaVA-NeXT: the whole image as one tile, then the tiles of the canvas that suits it best."""

import math

from PIL.Image import Image

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.llava import IMAGE, Tower
from herder.media.families.options import Options
from herder.media.families.pixels import tiled
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import CLIP, Look, Size, best_canvas, centred, fitted

_PINPOINTS = ((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))


class LlavaNext(Family):
    name = "LLaVA-NeXT"
    reserved = (IMAGE,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._look = Look(checkpoint.image, CLIP)
        self._tower = Tower(checkpoint.model)
        # The model picks the canvas again from its own list, so that list is the one to follow.
        pinpoints = checkpoint.model.get("image_grid_pinpoints", _PINPOINTS)
        self._canvases = tuple((int(width), int(height)) for height, width in pinpoints)
        self.anchors = {"image": Anchor(IMAGE, IMAGE, IMAGE + "\n")}
        self.defaults = {"image": self._look.defaults()}

    def image(self, image: Image, options: Options) -> Features:
        side = self._tower.side
        image = self._look.at_detail(image, options, side)
        canvas = best_canvas(image.size, self._canvases)
        grid = centred(self._look.resize(image, fitted(image.size, canvas, math.ceil)), canvas)
        views = [self._look.resize(image, (side, side)), grid]
        return Features(
            encoder_input=tiled(views, side, self._look.scale(options), batched=True),
            expansion=Expansion(((IMAGE, self._tower.tokens + self._grid_tokens(image.size, canvas)),)),
            side_tensors={"image_sizes": side_tensor([[image.height, image.width]])},
            cpu_keys=frozenset({"image_sizes"}),
        )

    def _grid_tokens(self, size: Size, canvas: Size) -> int:
        """The model drops the patches that are padding, and ends each row with a newline."""
        width, height = size
        columns, rows = (length // self._tower.side * self._tower.patches_across for length in canvas)
        if width / height > columns / rows:
            rows -= (rows - int(round(height * (columns / width), 7))) // 2 * 2
        else:
            columns -= (columns - int(round(width * (rows / height), 7))) // 2 * 2
        return rows * (columns + 1)
