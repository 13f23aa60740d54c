"""Preprocessing settings, and the overrides that a request may bring."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from herder.core.errors import InvalidRequest
from herder.core.media import Modality

_Pixels = Annotated[int, Meta(ge=1, le=2**40)]
_Frames = Annotated[int, Meta(ge=1, le=2048)]
_Mean = Annotated[float, Meta(ge=-255, le=255)]
_Std = Annotated[float, Meta(ge=0.001, le=255)]

_SECTIONS = {"images_kwargs": "image", "videos_kwargs": "video", "audio_kwargs": "audio"}
_SYNONYMS = {"nframes": "num_frames", "num_crops": "max_patches", "dynamic_hd": "max_patches"}


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that decides an item's tensors besides the file and the checkpoint. None: the family has no such
    setting."""

    image_mean: tuple[_Mean, _Mean, _Mean] | None = None
    image_std: tuple[_Std, _Std, _Std] | None = None
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    longest_edge: Annotated[int, Meta(ge=1, le=4096)] | None = None
    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None
    max_patches: Annotated[int, Meta(ge=1, le=64)] | None = None
    """The most tiles that an image is cut into."""
    detail: Literal["auto", "low", "high"] | None = None
    fps: Annotated[float, Meta(gt=0, le=1000)] | None = None
    num_frames: Annotated[int, Meta(ge=0, le=2048)] | None = None
    """0 leaves the count to `fps`."""
    min_frames: _Frames | None = None
    max_frames: _Frames | None = None

    @property
    def key(self) -> bytes:
        """Equal for equal options, in every process: for an item's hash."""
        return msgspec.json.encode(self)


def apply_overrides(
    defaults: Mapping[Modality, Options], modality: Modality, layers: Sequence[Mapping[str, object]]
) -> Options:
    options = defaults[modality]
    for layer in layers:
        changes: dict[str, Any] = {}
        for name, value in _entries(layer, modality, options):
            setting = _SYNONYMS.get(name, name)
            if _has(options, setting):
                changes[setting] = _checked(name, setting, value)
            elif not any(_has(other, setting) for other in defaults.values()):
                raise invalid_option(
                    name, f"this model has no such {modality} setting; it has {_names(options)}"
                )
        options = structs.replace(options, **_reconciled(options, changes))
    return options


def _has(options: Options, setting: str) -> bool:
    return setting in options.__struct_fields__ and getattr(options, setting) is not None


def _names(options: Options) -> str:
    return ", ".join(name for name in options.__struct_fields__ if _has(options, name)) or "none"


def _entries(
    layer: Mapping[str, object], modality: Modality, options: Options
) -> Iterator[tuple[str, object]]:
    """With `size` and the modality's own section unfolded, the more specific coming later."""
    given = {name: value for name, value in layer.items() if value is not None}
    if given.get("do_sample_frames") is True:
        del given["do_sample_frames"]  # Frames are always sampled.
    if "size" in given:
        by_area = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"} if options.max_pixels else {}
        for name, value in _object("size", given.pop("size")).items():
            if value is not None:
                yield by_area.get(name, name), value
    yield from ((name, value) for name, value in given.items() if name not in _SECTIONS)
    for name, owner in _SECTIONS.items():
        if name in given and owner == modality:
            section = _object(name, given[name])
            if nested := _SECTIONS.keys() & section.keys():
                raise invalid_option(min(nested), f"it cannot stand inside `{name}`")
            yield from _entries(section, modality, options)


def _object(name: str, value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise invalid_option(name, "expected an object")
    return value


def _checked(name: str, setting: str, value: object) -> object:
    if setting in ("image_mean", "image_std") and not isinstance(value, list | tuple):
        value = [value] * 3
    if setting == "detail" and isinstance(value, str):
        value = value.strip().lower()
        # Only `low` asks for less than the checkpoint's own resolution.
        value = "auto" if value in ("high", "original") else value
    try:
        return getattr(msgspec.convert({setting: value}, Options, strict=False), setting)
    except msgspec.ValidationError as error:
        raise invalid_option(name, str(error).partition(" - at ")[0]) from None


def _reconciled(options: Options, changes: dict[str, Any]) -> dict[str, Any]:
    """An inherited value gives way to an override that contradicts it."""
    if "fps" in changes:
        if changes.get("num_frames"):
            raise invalid_option("num_frames", "give it or `fps`, not both")
        changes["num_frames"] = 0
    for low, high in (("min_pixels", "max_pixels"), ("min_frames", "max_frames")):
        least, most = (changes.get(name, getattr(options, name)) for name in (low, high))
        if least is None or most is None or least <= most:
            continue
        if low in changes and high in changes:
            raise invalid_option(low, f"it is above `{high}`")
        changes[low] = changes[high] = least if low in changes else most
    if count := changes.get("num_frames", options.num_frames):
        bounded = min(max(count, changes.get("min_frames", count)), changes.get("max_frames", math.inf))
        if changes.setdefault("num_frames", bounded) != bounded:
            raise invalid_option("num_frames", "it is not between `min_frames` and `max_frames`")
    return changes


def invalid_option(name: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"Invalid media option `{name[:64]}`: {reason}", param="mm_processor_kwargs")
