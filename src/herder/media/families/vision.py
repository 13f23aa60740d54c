"""What the families that take pictures share: normalization, resizing and their limits."""

import math
from collections.abc import Callable, Iterable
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
BLACK, WHITE = (0, 0, 0), (255, 255, 255)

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
        _check_limit(image, size)
        width, height = size
        return image if image.size == size else image.resize((max(width, 1), max(height, 1)), self.resample)

    def at_detail(self, image: Image, options: Options, low_side: int = LOW_DETAIL_SIDE) -> Image:
        excess = max(image.size) / low_side
        if options.detail != "low" or excess <= 1:
            return image
        return self.resize(image, (round(image.width / excess), round(image.height / excess)))


def grids(most: int) -> list[Size]:
    """Every grid of up to `most` tiles, the smallest first."""
    found = ((columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1))
    return sorted(found, key=math.prod)


def best_canvas(size: Size, canvases: Iterable[Size]) -> Size:
    """The one that keeps most of the image's pixels, and then the smallest."""
    width, height = size

    def loss(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        return -min(int(width * scale) * int(height * scale), width * height), canvas[0] * canvas[1]

    return min(canvases, key=loss)


def fitted(size: Size, box: Size, rounding: Callable[[float], int]) -> Size:
    """The largest size of the same shape within `box`."""
    across, down = box[0] / size[0], box[1] / size[1]
    if across < down:
        return box[0], min(rounding(size[1] * across), box[1])
    return min(rounding(size[0] * down), box[0]), box[1]


def mean_colour(options: Options) -> tuple[int, ...]:
    return tuple(min(max(int(level * 255), 0), 255) for level in options.image_mean or (0, 0, 0))


def padded(image: Image, size: Size, colour: tuple[int, ...] = BLACK, corner: Size = (0, 0)) -> Image:
    if image.size == size:
        return image
    _check_limit(image, size)
    canvas = pillow.new("RGB", size, colour)
    canvas.paste(image, corner)
    return canvas


def centred(image: Image, size: Size, colour: tuple[int, ...] = BLACK) -> Image:
    return padded(image, size, colour, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))


def _check_limit(image: Image, size: Size) -> None:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise InvalidRequest(
            f"A {image.width}x{image.height} image would become {size[0]}x{size[1]} for this model, over the "
            f"limit of {MAX_IMAGE_PIXELS} pixels; crop it, or lower `min_pixels` or `max_pixels`"
        )


def _colour(value: Any) -> Colour:
    red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
    return float(red), float(green), float(blue)
