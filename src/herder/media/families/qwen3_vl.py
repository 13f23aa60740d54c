"""Qwen3-VL and Qwen3.5."""

from collections.abc import Iterable

import numpy as np
from PIL.Image import Image

from herder.media.families.base import Clip, Expansion, Features, Sampling
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.options import Options
from herder.media.families.pixels import round_up
from herder.media.families.qwen2_vl import END, START, VIDEO, QwenVL
from herder.media.families.sampling import frames_at_rate, require_frames, sampling_at
from herder.media.families.vision import HALF


class Qwen3VL(QwenVL):
    """A video's pixel bounds are for all its frames together."""

    name = "Qwen3-VL"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, HALF, video_patch=16, video_anchor=START + VIDEO + END)

    def sample(self, clip: Clip, options: Options) -> Sampling:
        require_frames(clip)
        count = options.num_frames or frames_at_rate(clip, options)
        source = self._videos.at_least_one_token((clip.width, clip.height))
        size = self._videos.fit(source, options, frames=round_up(count, self._videos.depth))
        return sampling_at(clip, np.linspace(0, len(clip.times) - 1, count).tolist(), size)

    def video(self, frames: Iterable[Image], sampling: Sampling, options: Options) -> Features:
        depth, tokens = self._videos.depth, self._videos.tokens(sampling.width, sampling.height)
        pieces: list[tuple[str, int]] = []
        for first in range(0, len(sampling.times), depth):
            group = sampling.times[first : first + depth]
            pieces += (
                (f"<{(group[0] + group[-1]) / 2:.1f} seconds>", 1),
                (START, 1),
                (VIDEO, tokens),
                (END, 1),
            )
        return self._videos.video(frames, sampling, options, Expansion(tuple(pieces[1:]), lead=pieces[0][0]))
