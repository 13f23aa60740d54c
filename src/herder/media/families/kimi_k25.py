"""Kimi-K2.5: an image at its own size, padded to whole tokens."""

import math

from PIL.Image import Image

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.pixels import Pixels, round_up, tiles
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import HALF, Look, padded

_BEGIN, _CONTENT, _PAD, _END = "<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"


class KimiK25(Family):
    name = "Kimi-K2.5"
    reserved = (_BEGIN, _CONTENT, _PAD, _END)

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Moonshot's checkpoints and those converted for transformers name the same settings differently.
        config = checkpoint.image.get("media_proc_cfg", checkpoint.image)
        self._look = Look(config, HALF)
        self._patch = int(config.get("patch_size", 14))
        self._unit = self._patch * int(config.get("merge_kernel_size", config.get("merge_size", 2)))
        self._most_patches = int(config.get("in_patch_limit", config.get("max_patches", 16_384)))
        most_across = config.get("patch_limit_on_one_side", config.get("size", {}).get("max_height", 512))
        self._longest = self._patch * int(most_across)
        self.anchors = {"image": Anchor(_PAD, _PAD, f"{_BEGIN}image{_CONTENT}{_PAD}{_END}")}
        self.defaults = {"image": self._look.defaults()}

    def image(self, image: Image, options: Options) -> Features:
        image, patch = self._look.at_detail(image, options), self._patch
        patches = math.prod(max(side // patch, 1) for side in image.size)
        scale = min(1.0, math.sqrt(self._most_patches / patches), self._longest / max(image.size))
        image = self._look.resize(image, (int(image.width * scale), int(image.height * scale)))
        width, height = (round_up(side, self._unit) for side in image.size)
        values = tiles(padded(image, (width, height)), patch, patch)
        return Features(
            encoder_input=Pixels(values, (len(values), 3, patch, patch), self._look.scale(options)),
            expansion=Expansion(((_PAD, width * height // self._unit**2),)),
            flat=True,
            side_tensors={"grid_thws": side_tensor([[1, height // patch, width // patch]])},
            cpu_keys=frozenset({"grid_thws"}),
        )
