"""Phi-3-Vision and Phi-3.5-Vision."""

import math

from PIL.Image import Image, Resampling, Transpose

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.overview import OverviewAndTiles
from herder.media.families.pixels import round_up
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import CLIP, WHITE, Look, centred

_IMAGE = "<|image|>"
_SIDE = 336
_TOKENS_ACROSS = 12


class Phi3V(Family):
    name = "Phi-3-Vision"
    reserved = (_IMAGE,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._look = Look(checkpoint.image, CLIP, Resampling.BILINEAR)
        self.anchors = {"image": Anchor(_IMAGE, _IMAGE, _IMAGE + "\n")}
        self.defaults = {"image": self._look.defaults(max_patches=checkpoint.image.get("num_crops", 16))}

    def image(self, image: Image, options: Options) -> Features:
        slots = options.max_patches or 1
        most = 1 if options.detail == "low" else slots
        if image.width < image.height:
            canvas = self._canvas(image.transpose(Transpose.TRANSPOSE), most).transpose(Transpose.TRANSPOSE)
        else:
            canvas = self._canvas(image, most)
        rows, columns = (length // _SIDE * _TOKENS_ACROSS for length in (canvas.height, canvas.width))
        # Each row of either view ends with a newline, and a separator stands between the views.
        tokens = rows * (columns + 1) + 1 + _TOKENS_ACROSS * (_TOKENS_ACROSS + 1)
        return Features(
            encoder_input=OverviewAndTiles.of(canvas, _SIDE, self._look.scale(options), slots),
            expansion=Expansion(((_IMAGE, tokens),)),
            side_tensors={"image_sizes": side_tensor([[canvas.height, canvas.width]])},
            cpu_keys=frozenset({"image_sizes"}),
        )

    def _canvas(self, landscape: Image, most: int) -> Image:
        aspect = landscape.width / landscape.height
        columns = max(n for n in range(1, most + 1) if n * math.ceil(n / aspect) <= most)
        resized = self._look.resize(landscape, (columns * _SIDE, int(columns * _SIDE / aspect)))
        return centred(resized, (resized.width, round_up(resized.height, _SIDE)), WHITE)
