"""A checkpoint's preprocessing settings, wherever its files keep them."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from herder.core.errors import SetupError

Config = Mapping[str, Any]

FILES = ("config.json", "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class Checkpoint(Struct, frozen=True, kw_only=True):
    """A key that a file sets to null is left out."""

    model: Config
    processor: Config
    image: Config
    video: Config
    audio: Config

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Checkpoint":
        model, shared, video, processor = (_parsed(name, files.get(name, b"{}")) for name in FILES)
        return cls(
            model=model,
            processor=processor,
            image=processor.get("image_processor", shared),
            video=processor.get("video_processor", video or shared),
            audio=processor.get("feature_extractor", processor.get("audio_processor", shared)),
        )


def _parsed(name: str, content: bytes) -> Config:
    try:
        config = json.loads(
            content, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None}
        )
    except ValueError as error:
        raise SetupError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise SetupError(f"{name} does not hold a JSON object")
    return config
