"""Gemma 3: an image stretched to a square, and with pan and scan also its parts."""

import math

from PIL.Image import Image, Resampling

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.pixels import tiled
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import HALF, Look

_START, _SOFT, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_GAP = "\n\n"
# The model was trained on these words.
_BEFORE_ORIGINAL = "Here is the original image "
_BEFORE_CROPS = " and here are some crops to help you see better "


class Gemma3(Family):
    name = "Gemma 3"
    reserved = (_START, _SOFT, _END)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.image
        self._look = Look(config, HALF, Resampling.BILINEAR)
        self._side = int(config.get("size", {}).get("height", 896))
        self._tokens = int(checkpoint.model.get("mm_tokens_per_image", 256))
        self._least_crop = int(config.get("pan_and_scan_min_crop_size", 256))
        self._most_crops = int(config.get("pan_and_scan_max_num_crops", 4))
        self._least_aspect = float(config.get("pan_and_scan_min_ratio_to_activate", 1.2))
        self.anchors = {"image": Anchor(_START, _SOFT, _START)}
        self.defaults = {"image": self._look.defaults(do_pan_and_scan=config.get("do_pan_and_scan", False))}

    def image(self, image: Image, options: Options) -> Features:
        crops = self._crops(image) if options.do_pan_and_scan and options.detail != "low" else []
        views = [self._look.resize(view, (self._side, self._side)) for view in (image, *crops)]
        block = [(_START, 1), (_SOFT, self._tokens), (_END, 1)]
        body = list(block)
        for index in range(len(crops)):
            body += [(_GAP + (" " if index else _BEFORE_CROPS) + _GAP, 1), *block]
        return Features(
            encoder_input=tiled(views, self._side, self._look.scale(options)),
            expansion=Expansion(tuple(body), lead=_BEFORE_ORIGINAL + _GAP if crops else _GAP, trail=_GAP),
            flat=True,
            side_tensors={"num_patches": side_tensor([len(views)])},
            cpu_keys=frozenset({"num_patches"}),
        )

    def _crops(self, image: Image) -> list[Image]:
        """Nearly square parts along the longer side."""
        short, long = sorted(image.size)
        count = min(max(min(math.floor(long / short + 0.5), long // self._least_crop), 2), self._most_crops)
        step = math.ceil(long / count)
        if long / short < self._least_aspect or min(step, short) < self._least_crop:
            return []
        spans = [(index * step, min((index + 1) * step, long)) for index in range(count)]
        if image.width >= image.height:
            return [image.crop((start, 0, end, short)) for start, end in spans]
        return [image.crop((0, start, short, end)) for start, end in spans]
