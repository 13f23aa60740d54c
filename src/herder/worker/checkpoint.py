"""A model's files, in a folder or on the Hugging Face hub."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.wire.bundle import BUNDLE_PATTERNS

logger = logging.getLogger(__name__)
T = TypeVar("T")

SINGLE_FILE = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""sentence-transformers reads the first that it finds."""
SENTENCE_MODEL_CONFIG = "config_sentence_transformers.json"
DESCRIPTION_PATTERNS = (
    *BUNDLE_PATTERNS,
    "added_tokens.json",
    "vocab.txt",
    "modules.json",
    *SENTENCE_CONFIGS,
    SENTENCE_MODEL_CONFIG,
    "*Pooling/config.json",
    WEIGHT_INDEX,
)


class WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    """Weights are fetched apart from the rest, so that an unsupported model is refused before that wait."""

    name: str
    folder: Path
    on_hub: bool

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "Checkpoint":
        folder = user_path(model)
        on_hub = not folder.is_dir()
        if on_hub:
            logger.info("Fetching %s", model)
            folder = _download(model, revision, list(DESCRIPTION_PATTERNS))
        if not (folder / "config.json").is_file():
            raise SetupError(f"{model} has no config.json, so it is not a Hugging Face model")
        return cls(model, folder.absolute(), on_hub)

    def weight_files(self) -> dict[str, str] | None:
        """The file of each weight, or None if all are in `SINGLE_FILE`."""
        if (self.folder / SINGLE_FILE).is_file() or not (self.folder / WEIGHT_INDEX).is_file():
            return None
        return read_json(self.folder / WEIGHT_INDEX, WeightIndex).weight_map

    def fetch_weights(self) -> Path:
        index = self.weight_files()
        files = [SINGLE_FILE] if index is None else sorted(set(index.values()))
        missing = [name for name in files if not (self.folder / name).is_file()]
        if missing and self.on_hub:
            logger.info("Downloading the weights of %s", self.name)
            # A snapshot's folder is named after its commit, which a branch may have left by now.
            _download(self.name, self.folder.name, missing)
        for name in missing:
            if not (self.folder / name).is_file():
                raise SetupError(f"{self.name} has no {name}; only safetensors weights are read")
        return self.folder

    def optional(self, name: str, shape: type[T]) -> T:
        path = self.folder / name
        return read_json(path, shape) if path.is_file() else shape()


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=shape)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=["original/*", "onnx/*"]
        )
    except HFValidationError:
        raise SetupError(f"{model} is neither a folder nor a model id such as OWNER/NAME") from None
    except GatedRepoError:
        raise SetupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except RevisionNotFoundError:
        raise SetupError(f"{model} has no revision {revision}") from None
    except RepositoryNotFoundError:
        raise SetupError(
            f"{model} is not a folder or a model on the hub; a private one needs HF_TOKEN"
        ) from None
    except Exception as error:
        # The hub's client raises its HTTP library's errors too, and those share no base with its own.
        raise SetupError(f"{model} is not a folder and cannot be downloaded: {first_line(error)}") from error
    return Path(folder)
