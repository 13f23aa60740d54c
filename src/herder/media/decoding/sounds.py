"""A sound, or a clip's sound track, as mono samples at the model's rate."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from herder.media.decoding.containers import check_duration, opened, packets
from herder.media.errors import BadMedia
from herder.settings.media import MediaSettings


def decode_sound(data: bytes, rate: int, limits: MediaSettings) -> NDArray[np.float32]:
    most_bytes, pieces, count = limits.mm_audio_max_decoded_bytes, [], 0
    with opened(data, "a sound", limits.mm_max_pixels) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadMedia("the file has no sound that can be decoded")
        for frame in _resampled(_frames(container, limits.mm_max_duration_secs), rate):
            count += frame.samples
            check_duration(count / rate, limits.mm_max_duration_secs)
            if count * 4 > most_bytes:
                raise BadMedia(f"its samples take over {most_bytes:,} bytes (--mm-audio-max-decoded-bytes)")
            # FFmpeg's own downmix is 3 dB louder than the mean, on which models are trained.
            pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1, dtype=np.float32))
    if not count:
        raise BadMedia("the sound is empty")
    samples: NDArray[np.float32] = np.concatenate(pieces)
    np.nan_to_num(samples, copy=False, posinf=1, neginf=-1)
    return samples


def _frames(container: Any, max_secs: float) -> Iterator[Any]:
    stream = container.streams.audio[0]
    for packet in packets(container, stream, max_secs):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            # Tags and padding between MP3 frames are common, and players pass over them.
            if container.format.name != "mp3":
                raise
    yield from stream.decode(None)


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Files that were joined can change their rate or channels on the way."""
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in run:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
