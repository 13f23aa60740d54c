"""From a file to its family's features. These calls compute, and import their decoders on first use."""

from typing import NamedTuple

from msgspec.structs import replace

from herder.media.errors import BadMedia
from herder.media.families.base import Family, Features
from herder.media.recipe import Recipe
from herder.settings.media import MediaSettings


class Preprocessed(NamedTuple):
    features: Features
    width: int = 0
    height: int = 0


def of_image(data: bytes, family: Family, recipe: Recipe, limits: MediaSettings) -> Preprocessed:
    from PIL.Image import Resampling

    from herder.media.decoding.images import decode_image

    image = decode_image(data, limits.mm_max_pixels, recipe.background)
    size = image.size
    if (fitted := recipe.fitted(*size)) != size:
        image = image.resize(fitted, Resampling.BICUBIC)
    return Preprocessed(family.image(image, recipe.options), *size)


def of_ordinary_image(
    data: bytes, family: Family, recipe: Recipe, limits: MediaSettings
) -> Preprocessed | None:
    """None if it might take long."""
    from herder.media.decoding.images import is_ordinary

    return of_image(data, family, recipe, limits) if is_ordinary(data) else None


def of_video(data: bytes, family: Family, recipe: Recipe, limits: MediaSettings) -> Preprocessed:
    from herder.media.decoding.clips import ClipReader

    reader = ClipReader(data, limits)
    clip = reader.clip
    width, height = recipe.fitted(clip.width, clip.height)
    sampling = family.sample(replace(clip, width=width, height=height), recipe.options)
    count, most_bytes = len(sampling.times), limits.mm_video_max_decoded_bytes
    if count > limits.mm_max_frames:
        raise BadMedia(f"{count} frames would be sampled, over {limits.mm_max_frames} (--mm-max-frames)")
    if count * sampling.width * sampling.height * 3 > most_bytes:
        raise BadMedia(f"its frames would take over {most_bytes:,} bytes (--mm-video-max-decoded-bytes)")
    frames = reader.frames(sampling.indices, recipe.background)
    return Preprocessed(family.video(frames, sampling, recipe.options), clip.width, clip.height)


def of_audio(data: bytes, family: Family, recipe: Recipe, limits: MediaSettings) -> Preprocessed:
    from herder.media.decoding.sounds import decode_sound

    return Preprocessed(family.audio(decode_sound(data, family.sample_rate, limits), recipe.options))
