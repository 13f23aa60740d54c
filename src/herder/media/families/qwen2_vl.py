"""Qwen2-VL and Qwen2.5-VL."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec import structs
from PIL.Image import Image

from herder.media.families.base import Anchor, Clip, Expansion, Family, Features, Sampling
from herder.media.families.checkpoint import Checkpoint, Config
from herder.media.families.merged_patches import Patcher, pixel_bounds
from herder.media.families.options import Options
from herder.media.families.sampling import MAX_CLIP_PIXELS, frames_at_rate, require_frames, sampling_at
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import CLIP, Colour

START, END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"


def _frame_settings(config: Config) -> dict[str, float]:
    usual = {"fps": 2.0, "num_frames": 0, "min_frames": 4, "max_frames": 768}
    return {name: config.get(name, value) for name, value in usual.items()}


class QwenVL(Family):
    """The generations differ in their video alone."""

    reserved: tuple[str, ...] = (START, END, IMAGE, VIDEO, "<|vision_pad|>")

    def __init__(
        self, checkpoint: Checkpoint, video_look: tuple[Colour, Colour], video_patch: int, video_anchor: str
    ) -> None:
        self._images = Patcher(checkpoint.image, CLIP, patch=14)
        self._videos = Patcher(checkpoint.video, video_look, video_patch)
        self.anchors = {
            "image": Anchor(IMAGE, IMAGE, START + IMAGE + END),
            "video": Anchor(video_anchor, VIDEO, START + VIDEO + END),
        }
        token = (2 * video_patch) ** 2
        self.defaults = {
            "image": self._images.look.defaults(**pixel_bounds(checkpoint.image, 4 * 28**2, 1280 * 28**2)),
            "video": self._videos.look.defaults(
                **pixel_bounds(checkpoint.video, 128 * token, 768 * token),
                **_frame_settings(checkpoint.video),
            ),
        }

    def image(self, image: Image, options: Options) -> Features:
        return self._images.image(image, self._images.fit(image.size, options), options, IMAGE)


class Qwen2VL(QwenVL):
    """A video's pixel bounds are for each frame."""

    name = "Qwen2-VL"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, CLIP, video_patch=14, video_anchor=VIDEO)

    def sample(self, clip: Clip, options: Options) -> Sampling:
        require_frames(clip)
        depth = self._videos.depth
        if options.num_frames:
            count = max(round(options.num_frames / depth) * depth, 1)
        else:
            count = max(frames_at_rate(clip, options) // depth * depth, 1)
        # In single precision, as the reference computes them.
        positions = np.floor((np.arange(count) * (len(clip.times) / count)).astype(np.float32))
        size = self._videos.fit((clip.width, clip.height), options, ceiling=MAX_CLIP_PIXELS // count)
        return sampling_at(clip, positions.tolist(), size)

    def video(self, frames: Iterable[Image], sampling: Sampling, options: Options) -> Features:
        groups = math.ceil(len(sampling.times) / self._videos.depth)
        tokens = groups * self._videos.tokens(sampling.width, sampling.height)
        return self._videos.video(frames, sampling, options, Expansion(((VIDEO, tokens),)))


class Qwen25VL(Qwen2VL):
    name = "Qwen2.5-VL"

    def video(self, frames: Iterable[Image], sampling: Sampling, options: Options) -> Features:
        features = super().video(frames, sampling, options)
        pace = {"second_per_grid_ts": side_tensor([self._videos.depth / sampling.fps], "float32")}
        return structs.replace(
            features, side_tensors={**features.side_tensors, **pace}, cpu_keys=features.cpu_keys.union(pace)
        )
