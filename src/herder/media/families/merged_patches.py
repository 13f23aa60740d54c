"""The design that Qwen-VL and GLM-4V share: any size, cut into patches that are merged in squares."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from herder.core.errors import InvalidRequest
from herder.media.families.base import Expansion, Features, Sampling
from herder.media.families.checkpoint import Config
from herder.media.families.options import Options
from herder.media.families.pixels import Pixels, plane, round_up
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import LOW_DETAIL_SIDE, Colour, Look, Size

_MAX_ASPECT = 200


def pixel_bounds(config: Config, least: int, most: int) -> dict[str, int]:
    size = config.get("size", {})
    return {
        "min_pixels": config.get("min_pixels", size.get("shortest_edge", size.get("min_pixels", least))),
        "max_pixels": config.get("max_pixels", size.get("longest_edge", size.get("max_pixels", most))),
    }


class Patcher:
    def __init__(self, config: Config, usual: tuple[Colour, Colour], patch: int) -> None:
        self.look = Look(config, usual)
        self.patch = int(config.get("patch_size", patch))
        self.merge = int(config.get("merge_size", 2))
        self.depth = int(config.get("temporal_patch_size", 2))
        self.unit = self.patch * self.merge

    def tokens(self, width: int, height: int) -> int:
        """Of an image, or of one group of `depth` frames."""
        return width * height // self.unit**2

    def fit(self, size: Size, options: Options, frames: int = 1, ceiling: float = math.inf) -> Size:
        """The nearest size in whole tokens that keeps `frames` pictures within the pixel bounds."""
        width, height = size
        _check_aspect(size)
        least = options.min_pixels or 0
        most = min(options.max_pixels or math.inf, max(ceiling, least))
        if options.detail == "low":
            most = min(most, frames * LOW_DETAIL_SIDE**2)
            least = min(least, int(most))
        unit = self.unit
        new_width, new_height = (round(side / unit) * unit for side in size)
        if frames * new_width * new_height > most:
            excess = math.sqrt(frames * height * width / most)
            new_width, new_height = (math.floor(side / excess / unit) * unit for side in size)
        elif frames * new_width * new_height < least:
            lack = math.sqrt(least / (frames * height * width))
            new_width, new_height = (round_up(side * lack, unit) for side in size)
        return max(new_width, unit), max(new_height, unit)

    def at_least_one_token(self, size: Size) -> Size:
        _check_aspect(size)
        if min(size) >= self.unit:
            return size
        growth = self.unit / min(size)
        return int(size[0] * growth), int(size[1] * growth)

    def image(self, image: Image, size: Size, options: Options, placeholder: str) -> Features:
        resized = self.look.resize(image, size)
        rows, columns = size[1] // self.patch, size[0] // self.patch
        values = np.empty((rows * columns, 3, self.patch**2), np.uint8)
        self._cut(resized, values)
        shape = (len(values), 3 * self.depth * self.patch**2)
        return Features(
            encoder_input=Pixels(values, shape, self.look.scale(options), copies=self.depth),
            expansion=Expansion(((placeholder, self.tokens(*size)),)),
            flat=True,
            side_tensors={"image_grid_thw": side_tensor([[1, rows, columns]])},
            cpu_keys=frozenset({"image_grid_thw"}),
        )

    def video(
        self, frames: Iterable[Image], sampling: Sampling, options: Options, expansion: Expansion
    ) -> Features:
        groups = math.ceil(len(sampling.times) / self.depth)
        rows, columns = sampling.height // self.patch, sampling.width // self.patch
        values = np.empty((groups, rows * columns, 3, self.depth, self.patch**2), np.uint8)
        slots = (values[group, :, :, index] for group in range(groups) for index in range(self.depth))
        source = iter(frames)
        for seen, repeats in enumerate(sampling.repeats):
            if (frame := next(source, None)) is None:
                raise InvalidRequest(
                    f"The video ended after {seen} of its {len(sampling.indices)} sampled frames"
                )
            last = next(slots)
            self._cut(self.look.resize(frame, (sampling.width, sampling.height)), last)
            for _ in range(repeats - 1):
                next(slots)[...] = last
        for padding in slots:
            padding[...] = last
        count = groups * rows * columns
        shape = (count, 3 * self.depth * self.patch**2)
        return Features(
            encoder_input=Pixels(values.reshape(count, 3, -1), shape, self.look.scale(options)),
            encoder_key="pixel_values_videos",
            expansion=expansion,
            flat=True,
            side_tensors={"video_grid_thw": side_tensor([[groups, rows, columns]])},
            cpu_keys=frozenset({"video_grid_thw"}),
        )

    def _cut(self, image: Image, target: NDArray[np.uint8]) -> None:
        """Fills `[patches, 3, patch²]`, the patches of each merged square being neighbours."""
        # A patch's line moves as one element, which is several times faster than byte by byte.
        line = np.dtype((np.void, self.patch))
        down, across, merge = image.height // self.unit, image.width // self.unit, self.merge
        for channel in range(3):
            lines = plane(image, channel).view(line).reshape(down, merge, self.patch, across, merge)
            patches = target[:, channel].view(line).reshape(down, across, merge, merge, self.patch)
            patches[...] = lines.transpose(0, 3, 1, 4, 2)


def _check_aspect(size: Size) -> None:
    if max(size) > _MAX_ASPECT * min(size):
        raise InvalidRequest(
            f"A {size[0]}x{size[1]} picture is over {_MAX_ASPECT} times as long as it is wide"
        )
