"""What the families that take pictures share: normalization, resizing and their limits."""

from typing import Any

from msgspec import convert
from PIL import Image as pillow
from PIL.Image import Image, Resampling

from herder.core.errors import InvalidRequest
from herder.media.families.checkpoint import Config
from herder.media.families.options import Options
from herder.media.families.pixels import Scale

Colour = tuple[float, float, float]
Size = tuple[int, int]
"""Width and height, as in Pillow."""

CLIP = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
HALF = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))

MAX_IMAGE_PIXELS = 1 << 25
LOW_DETAIL_SIDE = 512


class Look:
    """A checkpoint's way to resize and normalize the pictures of one modality."""

    def __init__(
        self, config: Config, usual: tuple[Colour, Colour], resample: Resampling = Resampling.BICUBIC
    ) -> None:
        self.resample = Resampling(config.get("resample", resample))
        self._factor = float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0
        self._mean, self._std = (
            (_colour(config.get("image_mean", usual[0])), _colour(config.get("image_std", usual[1])))
            if config.get("do_normalize", True)
            else (_colour(0), _colour(1))
        )

    def defaults(self, **settings: Any) -> Options:
        return convert(
            {"image_mean": self._mean, "image_std": self._std, "detail": "auto", **settings}, Options
        )

    def scale(self, options: Options) -> Scale:
        mean, std = options.image_mean or self._mean, options.image_std or self._std
        return Scale(self._factor, mean, std, overridden=(mean, std) != (self._mean, self._std))

    def resize(self, image: Image, size: Size) -> Image:
        width, height = size
        if width * height > MAX_IMAGE_PIXELS:
            raise InvalidRequest(
                f"A {image.width}x{image.height} image would be resized to {width}x{height}, above the limit "
                f"of {MAX_IMAGE_PIXELS} pixels; crop it, or lower `min_pixels`, `max_pixels` or `size`"
            )
        return image if image.size == size else image.resize((max(width, 1), max(height, 1)), self.resample)


def padded(image: Image, size: Size, colour: tuple[int, ...] = (0, 0, 0), *, centred: bool = False) -> Image:
    if image.size == size:
        return image
    canvas = pillow.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2) if centred else (0, 0))
    return canvas


def _colour(value: Any) -> Colour:
    red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
    return float(red), float(green), float(blue)
