"""All that decides what becomes of one file: the model's settings, then the request's, then the part's."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from herder.core.errors import InvalidRequest, SetupError
from herder.core.media import Modality
from herder.core.request import MediaOptions, MediaRef
from herder.media.errors import BadMedia
from herder.media.families.base import Family
from herder.media.families.options import Options

_Level = Annotated[int, Meta(ge=0, le=255)]
Colour = tuple[_Level, _Level, _Level]

WHITE: Colour = (255, 255, 255)
_NAMED_COLOURS = {"white": "ffffff", "black": "000000"}
_EVERY_MODEL = ""
_BACKGROUND, _LONG_SIDE = "rgba_background_color", "max_long_side_pixel"


class Recipe(Struct, frozen=True):
    modality: Modality
    options: Options
    background: Colour = WHITE
    long_side: int | None = None
    """A larger picture is shrunk to this before the family sees it."""

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = min(1.0, (self.long_side or max(width, height)) / max(width, height))
        return max(round(width * scale), 1), max(round(height * scale), 1)


class Backgrounds:
    def __init__(self, entries: tuple[str, ...]) -> None:
        self._colours: dict[str, Colour] = {}
        for entry in entries:
            model, _, text = entry.rpartition("=")
            word = text.strip().lower().removeprefix("#")
            try:
                red, green, blue = bytes.fromhex(_NAMED_COLOURS.get(word, word))
            except ValueError:
                message = f"--mm-alpha-background takes white, black, RRGGBB or MODEL=one, but got {entry!r}"
                raise SetupError(message) from None
            self._colours[model.strip()] = red, green, blue

    def of(self, model: str | None) -> Colour:
        return self._colours.get(model or _EVERY_MODEL) or self._colours.get(_EVERY_MODEL, WHITE)


def recipe_for(ref: MediaRef, asked: MediaOptions, family: Family, background: Colour) -> Recipe:
    reading, own = _io_section(asked, ref.modality), dict(ref.options or {})
    if family.defaults[ref.modality].detail is None:
        own.pop("detail", None)  # Clients send it to every model, as a hint.
    if reading.get("num_frames") == -1:
        del reading["num_frames"]  # vLLM's way to leave the count to the model.
    if reading.get("fps") == -1:
        del reading["fps"]
    if "num_frames" in reading and "fps" in reading:
        reading["max_frames"] = reading.pop("num_frames")  # Given both, vLLM takes the fewer frames.
    long_side = None
    for layer in (reading, own):
        background = _take(layer, _BACKGROUND, Colour) or background
        long_side = _take(layer, _LONG_SIDE, Annotated[int, Meta(ge=1)]) or long_side
    options = family.options(ref.modality, reading, asked.processor or {}, own)
    return Recipe(ref.modality, options, background, long_side)


def has_overrides(ref: MediaRef, asked: MediaOptions) -> bool:
    own = (ref.options or {}).keys() - {"detail"}
    return bool(own or asked.processor or _io_section(asked, ref.modality))


def _io_section(asked: MediaOptions, modality: Modality) -> dict[str, Any]:
    sections = {name: section for name, section in (asked.io or {}).items() if section is not None}
    for name, section in sections.items():
        if name not in ("image", "video", "audio") or not isinstance(section, Mapping):
            message = (
                f"Invalid 'media_io_kwargs': expected objects under image, video or audio, not {name[:64]!r}."
            )
            raise InvalidRequest(message, param="media_io_kwargs")
    return {name: value for name, value in sections.get(modality, {}).items() if value is not None}


def _take(layer: dict[str, Any], name: str, kind: Any) -> Any:
    value = layer.pop(name, None)
    try:
        return None if value is None else msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadMedia(f"`{name}` is invalid: {str(error).partition(' - at ')[0]}") from None
