"""Pixtral and Mistral Small 3: an image at its own size, with a token after each row of patches."""

import math

from PIL.Image import Image

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options, invalid_option
from herder.media.families.pixels import round_up, whole
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import CLIP, Look

_IMAGE, _BREAK, _END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"


class Pixtral(Family):
    name = "Pixtral"
    reserved = (_IMAGE, _BREAK, _END)

    def __init__(self, checkpoint: Checkpoint) -> None:
        model = checkpoint.model
        self._look = Look(checkpoint.image, CLIP)
        merge = model.get("spatial_merge_size", 2 if model["model_type"] == "mistral3" else 1)
        self._unit = int(model.get("vision_config", {}).get("patch_size", 16) * merge)
        # The encoder has no positions beyond its own size.
        self._ceiling = int(checkpoint.image.get("size", {}).get("longest_edge", 1024))
        self.anchors = {"image": Anchor(_IMAGE, _IMAGE, _IMAGE)}
        self.defaults = {"image": self._look.defaults(longest_edge=self._ceiling)}

    def image(self, image: Image, options: Options) -> Features:
        edge = options.longest_edge or self._ceiling
        if edge > self._ceiling:
            raise invalid_option("longest_edge", f"this model takes at most {self._ceiling}")
        image = self._look.at_detail(image, options)
        excess = max(max(image.size) / edge, 1)
        width, height = (round_up(max(math.floor(side / excess), 1), self._unit) for side in image.size)
        rows = ((_IMAGE, width // self._unit), (_BREAK, 1)) * (height // self._unit)
        return Features(
            encoder_input=whole(self._look.resize(image, (width, height)), self._look.scale(options)),
            expansion=Expansion((*rows[:-1], (_END, 1))),
            side_tensors={"image_sizes": side_tensor([[height, width]])},
            cpu_keys=frozenset({"image_sizes"}),
        )
