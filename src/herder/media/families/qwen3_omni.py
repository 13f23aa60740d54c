"""Qwen3-Omni: Qwen2.5-VL's pictures and Qwen3-ASR's sounds. A clip's own sound is not read."""

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from herder.media.families.base import Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.qwen2_vl import Qwen25VL
from herder.media.families.qwen_audio import Qwen3Asr

FRAME_PIXELS = {"min_pixels": 128 * 32**2, "max_pixels": 768 * 32**2}
"""Its processor sets these over whatever the checkpoint has."""


class Qwen3Omni(Qwen25VL):
    name = "Qwen3-Omni"

    def __init__(self, checkpoint: Checkpoint) -> None:
        video = {name: value for name, value in checkpoint.video.items() if name != "size"} | FRAME_PIXELS
        super().__init__(structs.replace(checkpoint, video=video))
        self._sounds = Qwen3Asr(structs.replace(checkpoint, audio={**checkpoint.audio, "min_length": 0}))
        self._sounds.name = self.name
        self.sample_rate = self._sounds.sample_rate
        self.reserved = (*self.reserved, *self._sounds.reserved)
        self.anchors = {**self.anchors, **self._sounds.anchors}
        self.defaults = {**self.defaults, **self._sounds.defaults}

    def audio(self, samples: NDArray[np.float32], options: Options) -> Features:
        return self._sounds.audio(samples, options)
