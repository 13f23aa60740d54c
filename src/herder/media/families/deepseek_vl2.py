"""DeepSeek-VL2: the whole image as one tile, then the tiles of the canvas that suits it best."""

import math

from PIL.Image import Image

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.pixels import tiled
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import HALF, Look, Size, best_canvas, mean_colour, padded

_IMAGE = "<image>"


def load(checkpoint: Checkpoint) -> Family | None:
    """DeepSeek-OCR has the same model type, and another layout."""
    is_ocr = any("OCR" in name for name in checkpoint.model.get("architectures", ()))
    return None if is_ocr else DeepSeekVL2(checkpoint)


class DeepSeekVL2(Family):
    name = "DeepSeek-VL2"
    reserved = (_IMAGE,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = {**checkpoint.model, **checkpoint.processor}
        self._look = Look({**checkpoint.processor, "do_normalize": config.get("normalize", True)}, HALF)
        self._canvases = tuple((int(width), int(height)) for width, height in config["candidate_resolutions"])
        self._side = self._canvases[0][0]
        self._across: int = math.ceil(
            self._side // config.get("patch_size", 14) / config.get("downsample_ratio", 2)
        )
        self.anchors = {"image": Anchor(_IMAGE, _IMAGE, _IMAGE + "\n")}
        self.defaults = {"image": self._look.defaults(do_image_splitting=True)}

    def image(self, image: Image, options: Options) -> Features:
        side, across = self._side, self._across
        splits = options.do_image_splitting and options.detail != "low"
        canvas = best_canvas(image.size, self._canvases) if splits else (side, side)
        columns, rows = canvas[0] // side, canvas[1] // side
        views = [self._letterboxed(image, box, options) for box in ((side, side), canvas)]
        # Each row of either view ends with a newline, and a separator stands between the views.
        tokens = across * (across + 1) + 1 + rows * across * (columns * across + 1)
        return Features(
            encoder_input=tiled(views, side, self._look.scale(options)),
            expansion=Expansion(((_IMAGE, tokens),)),
            flat=True,
            side_tensors={"images_spatial_crop": side_tensor([[columns, rows]])},
            cpu_keys=frozenset({"images_spatial_crop"}),
        )

    def _letterboxed(self, image: Image, box: Size, options: Options) -> Image:
        """Rounded as by Pillow's `ImageOps.pad`, which fails on a sliver."""
        width, height = box
        if image.width / image.height > width / height:
            height = round(image.height / image.width * width)
        else:
            width = round(image.width / image.height * height)
        corner = round((box[0] - width) / 2), round((box[1] - height) / 2)
        return padded(self._look.resize(image, (width, height)), box, mean_colour(options), corner)
