"""The options that say how media is preprocessed, for a whole request and for one part."""

from typing import Any

from herder.api.fields import Fields, check_depth
from herder.core.request import MediaOptions

PART_OPTIONS = frozenset(
    {
        "detail",
        "do_image_splitting",
        "do_pan_and_scan",
        "dynamic_hd",
        "fps",
        "image_mean",
        "image_std",
        "longest_edge",
        "max_frames",
        "max_long_side_pixel",
        "max_patches",
        "max_pixels",
        "min_frames",
        "min_pixels",
        "nframes",
        "num_crops",
        "num_frames",
        "rgba_background_color",
        "size",
    }
)
_NONE = MediaOptions()


def read_media_options(fields: Fields) -> MediaOptions:
    if "mm_processor_kwargs" not in fields.values and "media_io_kwargs" not in fields.values:
        return _NONE
    processor, io = fields.free_form("mm_processor_kwargs"), fields.free_form("media_io_kwargs")
    return MediaOptions(processor or None, io or None)


def read_part_options(*holders: Fields | None) -> dict[str, Any] | None:
    """Clients put these beside the URL or beside the part's type. A later holder wins."""
    options = {}
    for fields in filter(None, holders):
        for name in sorted(PART_OPTIONS.intersection(fields.values)):
            value = fields.word(name) if name == "detail" else fields.take(name)
            check_depth(fields.param(name), value)
            if value is not None and value != "auto":
                options[name] = value
    return options or None
