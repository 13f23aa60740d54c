"""Which frames of a clip the model sees."""

import math
from collections.abc import Sequence

import numpy as np

from herder.core.errors import InvalidRequest
from herder.media.families.base import Clip, Sampling
from herder.media.families.options import Options
from herder.media.families.vision import Size

MAX_CLIP_PIXELS = 80_000_000


def frames_at_rate(clip: Clip, options: Options) -> int:
    """The count that `fps` asks for, within `min_frames`, `max_frames` and what the clip has."""
    # A duration of 2.9999999 s is 3 s.
    wanted = math.floor(clip.duration * (options.fps or 0) + 1e-6)
    return min(max(wanted, options.min_frames or 1), options.max_frames or wanted, len(clip.times))


def require_frames(clip: Clip) -> None:
    if len(clip.times) == 0:
        raise InvalidRequest("The video has no frames")


def sampling_at(clip: Clip, positions: Sequence[float], size: Size) -> Sampling:
    """`positions` are frame numbers in a clip of this length whose rate is constant.

    Where the rate varies, each stands for a moment, and takes the frame that is on screen then.
    """
    width, height = size
    if len(positions) * width * height > MAX_CLIP_PIXELS:
        raise InvalidRequest(
            f"{len(positions)} frames of {width}x{height} exceed the limit of {MAX_CLIP_PIXELS} pixels for "
            "a video; lower `min_pixels`, `max_pixels`, `fps` or `num_frames`"
        )
    shown = np.asarray(clip.times, np.float64)
    duration = max(clip.duration, float(shown[-1]))
    if _is_steady(shown, duration):
        picks = np.round(positions).astype(int)
        times = shown[picks]
    else:
        times = np.asarray(positions) * duration / len(shown)
        if len(shown) > 1 and positions[-1] == len(shown) - 1:
            # Whoever asks for the last frame gets it, however briefly it is shown.
            times *= max(1.0, shown[-1] / times[-1])
        picks = np.searchsorted(shown, times + 1e-6, side="right") - 1
    indices, repeats = np.unique(picks, return_counts=True)
    return Sampling(
        indices=tuple(indices.tolist()),
        repeats=tuple(repeats.tolist()),
        times=tuple(times.tolist()),
        fps=len(positions) / duration if duration > 0 else 1.0,
        width=width,
        height=height,
    )


def _is_steady(shown: np.ndarray, duration: float) -> bool:
    """Within what a container's rounding of times explains."""
    if len(shown) == 1:
        return True
    even, period = np.linspace(0, shown[-1], len(shown), retstep=True)
    return bool(np.abs(shown - even).max() <= period / 4 and duration - shown[-1] <= 2 * period)
