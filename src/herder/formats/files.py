"""A model's small files, from a folder, the hub or a worker's bundle."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from herder.core.errors import SetupError
from herder.core.paths import user_path

NAMED_TEMPLATES = "additional_chat_templates/"
MEDIA_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_WANTED = (
    *MEDIA_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tiktoken.model",
    "*.tiktoken",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{NAMED_TEMPLATES}*.jinja",
)
MAX_BUNDLE_BYTES = 200 * 2**20
MAX_UNPACKED_BYTES = 500 * 2**20
MAX_BUNDLE_MEMBERS = 50


class ModelFiles:
    def __init__(self, origin: str, contents: Mapping[str, bytes]) -> None:
        self.origin = origin
        """Where the files came from, in words for a message."""
        self.contents = contents

    def text(self, name: str) -> str:
        return decode_text(self.contents[name], f"{name} of {self.origin}")

    def json(self, name: str) -> dict[str, Any]:
        """The object in that file, or an empty one if there is no such file."""
        if name not in self.contents:
            return {}
        try:
            # Unlike msgspec, `json` reads the `Infinity` that some configurations hold.
            value = json.loads(self.text(name))
        except ValueError as error:
            raise SetupError(f"{name} of {self.origin} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise SetupError(f"{name} of {self.origin} does not hold a JSON object")
        return value


def decode_text(data: bytes, what: str) -> str:
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError(f"{what} is not UTF-8 text") from None


def read_location(location: str) -> ModelFiles:
    location = location.strip()
    if not location:
        raise SetupError("the tokenizer's location is empty; name a folder or a hub id")
    try:
        path = user_path(location)
        if path.is_dir():
            return ModelFiles(location, _read_folder(path))
        if path.is_file():
            name = "tokenizer.json" if path.suffix.lower() == ".json" else path.name
            contents = _read_folder(path.parent)
            contents.pop("tokenizer.json", None)
            return ModelFiles(location, contents | {name: path.read_bytes()})
        if location.startswith(("/", ".", "~")) or location.count("/") > 1:
            raise SetupError(f"cannot load a tokenizer from {location}: there is no such file or folder")
        return ModelFiles(location, _read_folder(_download(location)))
    except (OSError, RuntimeError) as error:
        raise SetupError(f"cannot read the tokenizer files of {location}: {first_line(error)}") from None


def read_bundle(bundle: bytes) -> ModelFiles:
    origin = "the worker's tokenizer bundle"
    if len(bundle) > MAX_BUNDLE_BYTES:
        raise SetupError(f"{origin} is larger than {MAX_BUNDLE_BYTES >> 20} MiB")
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            members = archive.infolist()
            if len(members) > MAX_BUNDLE_MEMBERS:
                raise SetupError(f"{origin} has more than {MAX_BUNDLE_MEMBERS} files")
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise SetupError(f"{origin} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB")
            contents = {}
            for member in members:
                if any(fnmatchcase(member.filename, pattern) for pattern in _WANTED):
                    # Only deflate is unpacked within a bound, whatever size the member claims.
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        raise SetupError(f"{origin} holds a file that is neither stored nor deflated")
                    with archive.open(member) as file:
                        contents[member.filename] = file.read(member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise SetupError(f"{origin} is not a readable ZIP file: {first_line(error)}") from None
    return ModelFiles(origin, contents)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _read_folder(folder: Path) -> dict[str, bytes]:
    paths = (path for pattern in _WANTED for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _download(model: str) -> Path:
    """The hub library reads HF_TOKEN, and falls back on its cache when the hub cannot be reached."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, allow_patterns=list(_WANTED)))
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "it is neither a folder nor a model on the hub; if it is private, set HF_TOKEN"
    except errors.HFValidationError:
        cause = "it is neither a folder nor a valid hub id"
    except errors.LocalEntryNotFoundError as error:
        cause = f"it is not a folder, not cached, and the hub did not give it ({first_line(error)})"
    except Exception as error:  # The HTTP client's own errors come through too.
        cause = first_line(error)
    raise SetupError(f"cannot load a tokenizer from {model}: {cause}")
